"""A JSON Schema for each URN's payload. Checking needs the extra `[schema]`."""

from collections.abc import Mapping
from typing import Any

import msgspec

from babelqueue.core.context import Call
from babelqueue.core.messages import Outgoing
from babelqueue.core.middleware import Draft, Encode, Middleware, Proceed
from babelqueue.core.routes import UnknownUrnRoute
from babelqueue.core.signatures import Handler
from babelqueue.core.steps import Run, Steps, wrap_handler
from babelqueue.exceptions import ConfigurationError, InvalidPayloadError, PayloadMismatchError
from babelqueue.schema.checker import compiled
from babelqueue.schema.providers import DirProvider, MapProvider, Schema, SchemaProvider, written
from babelqueue.schema.sensitive import SensitivePath, sensitive_paths

__all__ = [
    "DirProvider",
    "InvalidPayloadError",
    "MapProvider",
    "Schema",
    "SchemaProvider",
    "Schemas",
    "SensitivePath",
    "check",
    "sensitive_paths",
    "validate",
    "wrap",
]


def check(provider: SchemaProvider, urn: str, data: Mapping[str, Any]) -> str | None:
    """A violation, such as `lines[0].sku: not_a_string`. None if `data` fits or has no schema."""
    schema = provider.schema_for(urn)
    return None if schema is None else compiled(written(schema)).violation(data)


def validate(provider: SchemaProvider, urn: str, data: Mapping[str, Any]) -> None:
    """Raise `InvalidPayloadError` if `data` breaks the schema of `urn`."""
    _require(provider, urn, data, InvalidPayloadError)


def wrap(provider: SchemaProvider, urn: str, handler: Handler) -> Handler:
    """A handler that dead-letters a payload which breaks the schema, and passes on the rest."""
    _compile(provider, urn)

    def checking(data: dict[str, Any], meta: object, envelope: object) -> Steps:
        _require(provider, urn, data, PayloadMismatchError)
        return (yield Run(data))

    return wrap_handler(handler, checking)


class Schemas(Middleware):
    """What an app does with its `schemas=`."""

    depth = 1
    cipher: Any = None
    """Set by a subclass that encrypts fields."""

    def __init__(self, schemas: SchemaProvider | Mapping[str, Schema]) -> None:
        self.provider = MapProvider(schemas) if isinstance(schemas, Mapping) else schemas
        if not isinstance(self.provider, SchemaProvider):
            raise ConfigurationError(
                "schemas must map URNs to schemas, or be a provider such as DirProvider(path); "
                f"not {type(schemas).__name__}"
            )
        for schema in self._known():
            compiled(written(schema))

    def compile(self, urn: str) -> None:
        """Compile the schemas now, so that a bad one fails at start-up and not per message."""
        _compile(self.provider, urn)

    def publishing(self, draft: Draft, encode: Encode) -> list[Outgoing]:
        messages = encode(draft)
        self.check_outgoing(messages[0].summary.urn, messages[0].body)
        return messages

    def check_outgoing(self, urn: str, body: bytes) -> None:
        """Checks the encoded bytes, so as to see a datetime or a model as a consumer will."""
        if self.provider.schema_for(urn) is not None:
            self._check_outgoing(urn, msgspec.json.decode(body).get("data") or {})

    def handling(self, call: Call, data: dict[str, Any], proceed: Proceed) -> Steps:
        # A message with an unknown URN may be for a newer worker, which has a newer schema.
        is_unknown = isinstance(call.route, UnknownUrnRoute)
        return (yield from proceed(data if is_unknown else self.open(call, data)))

    def open(self, call: Call, data: dict[str, Any]) -> dict[str, Any]:
        """A received payload, as the app's code is to see it."""
        _require(self.provider, call.envelope.job, data, PayloadMismatchError)
        return data

    def in_the_clear(self, urn: str, data: dict[str, Any]) -> dict[str, Any]:
        """An outgoing payload, with any encrypted fields decrypted."""
        return data

    def _check_outgoing(self, urn: str, data: dict[str, Any]) -> None:
        validate(self.provider, urn, data)

    def _known(self) -> list[Schema]:
        """The schemas whose faults can be found at start-up."""
        return [*self.provider.schemas.values()] if isinstance(self.provider, MapProvider) else []


def _compile(provider: SchemaProvider, urn: str) -> None:
    if (schema := provider.schema_for(urn)) is not None:
        compiled(written(schema))


def _require(
    provider: SchemaProvider, urn: str, data: Mapping[str, Any], error: type[InvalidPayloadError]
) -> None:
    if violation := check(provider, urn, data):
        message = f"data for {urn!r} does not match its URN schema: {violation}"
        raise error(message, urn=urn, violation=violation)
