"""Our own members of an envelope, which are under `meta.ext.babelqueue`.

The wire format keeps `meta.ext` for vendors, and every SDK keeps it through a retry.
"""

from collections.abc import Mapping
from typing import Any

from babelqueue.exceptions import ConfigurationError

PATH = ("ext", "babelqueue")


def extensions_of(meta: Mapping[str, Any]) -> dict[str, Any]:
    """Any producer may have written them, so check each one's type."""
    members: Any = meta
    for name in PATH:
        members = members.get(name) if isinstance(members, dict) else None
    return members if isinstance(members, dict) else {}


def with_extensions(meta: Mapping[str, Any] | None, **members: object) -> dict[str, Any]:
    """A copy of `meta` that also has these."""
    return _with({} if meta is None else meta, PATH, members)


def _with(parent: object, path: tuple[str, ...], members: Mapping[str, object]) -> dict[str, Any]:
    if not isinstance(parent, Mapping):
        raise ConfigurationError(
            f"{', '.join(members)} is kept in meta.ext.babelqueue, so meta, meta.ext and that "
            f"member must be mappings, not {type(parent).__name__}"
        )
    if not path:
        return {**parent, **members}
    return {**parent, path[0]: _with(parent.get(path[0], {}), path[1:], members)}
