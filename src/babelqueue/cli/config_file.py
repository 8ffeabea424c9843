"""The user's own defaults, in a TOML file."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from babelqueue.exceptions import ConfigurationError

if TYPE_CHECKING:
    from pathlib import Path

DEFAULTS = {"url": "sqlite://", "queue": "default", "dead_letter_queue": None, "state_url": None}


def variable_for(key: str) -> str:
    return f"BABELQUEUE_{key.upper()}"


def location() -> "Path":
    from pathlib import Path

    from platformdirs import user_config_path

    chosen = os.environ.get("BABELQUEUE_CONFIG")
    return Path(chosen or user_config_path("babelqueue", appauthor=False) / "config.toml")


def load() -> dict[str, str]:
    import tomllib

    path = location()
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        return {}
    except UnicodeDecodeError:
        raise ConfigurationError(f"{path} is not UTF-8; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigurationError(
            f'{path} is not TOML: {error}; write each line as key = "value"'
        ) from None
    for key, value in settings.items():
        if key not in DEFAULTS:
            raise ConfigurationError(
                f"{path} has the unknown key {key!r}; the keys are {', '.join(DEFAULTS)}"
            )
        if not isinstance(value, str):
            raise ConfigurationError(f'in {path}, {key} must be text, as in {key} = "value"')
    return {key: value for key, value in settings.items() if value}


def save(settings: Mapping[str, str]) -> None:
    """The file is replaced whole, and at no moment can another user read it."""
    import json
    import tempfile

    path = location().resolve()
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    descriptor, unfinished = tempfile.mkstemp(dir=path.parent)
    with open(descriptor, "w", encoding="utf-8") as file:
        for key, value in settings.items():
            # For printable text, TOML's quoting is JSON's.
            file.write(f"{key} = {json.dumps(value, ensure_ascii=False)}\n")
    os.replace(unfinished, path)
