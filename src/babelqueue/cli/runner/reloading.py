"""Watches a project's source files for `--reload`."""

import logging
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path
from typing import Self

from babelqueue.exceptions import missing_extra

try:
    import watchfiles
except ModuleNotFoundError as error:
    raise missing_extra("--reload", error.name, "reload") from error

log = logging.getLogger("babelqueue.supervisor")

_NOT_SOURCE = {"site-packages", "node_modules"}


class SourceWatcher:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        # It logs every change, such as each write to a SQLite queue in this folder.
        logging.getLogger("watchfiles").setLevel(logging.WARNING)
        # With a filter of its own, it would not return while other files keep changing.
        self._changes = watchfiles.watch(
            folder,
            watch_filter=None,
            debounce=300,
            rust_timeout=50,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )

    def __enter__(self) -> Self:
        next(self._changes)  # Watching starts here, before any process has read the files.
        log.info("watching the .py files under %s", self._folder)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._changes.close()

    def has_changed(self) -> bool:
        """Waits a moment for a change."""
        changed = sorted({path for _, path in next(self._changes) if self._is_source(Path(path))})
        for path in changed:
            # Python trusts its bytecode after an edit that keeps the file's size and second.
            with suppress(OSError):
                Path(cache_from_source(path)).unlink()
        if changed:
            log.info("%s has changed; restarting", changed[0])
        return bool(changed)

    def _is_source(self, path: Path) -> bool:
        if path.suffix != ".py" or not path.is_relative_to(self._folder):
            return False
        inside = path.relative_to(self._folder)
        if any(part.startswith(".") or part in _NOT_SOURCE for part in inside.parts):
            return False
        return not any((self._folder / it / "pyvenv.cfg").exists() for it in inside.parents[:-1])
