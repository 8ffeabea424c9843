"""Where the schema of a URN comes from."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import msgspec

from babelqueue.envelope.subclasses import as_base
from babelqueue.exceptions import ConfigurationError

Schema = Mapping[str, Any]


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    try:
        return as_base(value)
    except TypeError:
        raise ConfigurationError(
            f"a schema can hold only what JSON can, not {type(value).__name__}"
        ) from None


written = msgspec.json.Encoder(enc_hook=_plain).encode
"""Gives a schema's cache key, since a provider may make a new mapping each time."""


@runtime_checkable
class SchemaProvider(Protocol):
    def schema_for(self, urn: str) -> Schema | None: ...


class MapProvider:
    def __init__(self, schemas: Mapping[str, Schema]) -> None:
        self.schemas = dict(schemas)

    def schema_for(self, urn: str) -> Schema | None:
        return self.schemas.get(urn)


class _Entry(msgspec.Struct):
    urn: str = ""
    schema: str = ""


class _Manifest(msgspec.Struct):
    schemas: list[_Entry]


class DirProvider(MapProvider):
    """The schema files that a manifest lists, relative to itself. All are read at once."""

    def __init__(self, manifest_path: str | PathLike[str]) -> None:
        folder = Path(manifest_path).parent
        entries = _read(Path(manifest_path), _Manifest).schemas
        super().__init__(
            {e.urn: _read(folder / e.schema, dict) for e in entries if e.urn and e.schema}
        )


def _read(path: Path, kind: type) -> Any:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError) as error:
        raise ConfigurationError(f"cannot read schemas from {path}: {error}") from None
