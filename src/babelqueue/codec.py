"""Envelopes as plain dicts, for code that talks to a broker by itself."""

import time
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from babelqueue.envelope import reading, writing
from babelqueue.envelope.reading import Poison
from babelqueue.envelope.rules import SCHEMA_VERSION, SOURCE_LANG
from babelqueue.envelope.text import has_text
from babelqueue.exceptions import BabelQueueError

__all__ = ["SCHEMA_VERSION", "SOURCE_LANG", "EnvelopeCodec", "HasTraceId", "PolyglotMessage"]

UNNAMED_QUEUE = b"default".decode()
"""An object of its own, so that an outbox can tell by `is` that the caller named no queue."""


@runtime_checkable
class PolyglotMessage(Protocol):
    """An object that knows its own URN and payload."""

    def get_babel_urn(self) -> str: ...

    def to_payload(self) -> Mapping[str, Any]: ...


@runtime_checkable
class HasTraceId(Protocol):
    """A message that continues a trace."""

    def get_babel_trace_id(self) -> str | None: ...


class EnvelopeCodec:
    @staticmethod
    def make(
        urn: str,
        data: Mapping[str, Any],
        *,
        queue: str = UNNAMED_QUEUE,
        trace_id: str | None = None,
        meta: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        envelope = writing.make(urn, data, queue, trace_id, meta, time.time())
        return envelope | {"data": dict(envelope["data"])}

    @staticmethod
    def from_message(message: PolyglotMessage, queue: str = UNNAMED_QUEUE) -> dict[str, Any]:
        trace_id = message.get_babel_trace_id() if isinstance(message, HasTraceId) else None
        return EnvelopeCodec.make(
            message.get_babel_urn(), message.to_payload(), queue=queue, trace_id=trace_id
        )

    @staticmethod
    def encode(envelope: Mapping[str, Any]) -> str:
        members = dict(envelope)
        writing.refuse_forbidden(members)
        return writing.serialise(members).decode()

    @staticmethod
    def decode(raw: str | bytes) -> dict[str, Any]:
        """The members of `raw`, or `{}` if it is not a JSON object. Raises if it has no URN."""
        verdict = _read(raw)
        if not isinstance(verdict, Poison):
            return verdict.as_dict()
        if verdict.members is not None and not reading.identity(verdict.members):
            raise BabelQueueError(reading.NO_IDENTITY)
        return verdict.members or {}

    @staticmethod
    def poison_cause(raw: str | bytes) -> str | None:
        """Why a worker would keep `raw` from every handler, or None."""
        verdict = _read(raw)
        return verdict.cause if isinstance(verdict, Poison) else None

    @staticmethod
    def urn(envelope: Mapping[str, Any]) -> str:
        return reading.identity(dict(envelope))

    @staticmethod
    def accepts(envelope: Mapping[str, Any]) -> bool:
        """The strict check. Workers also handle envelopes that have nothing but a URN."""
        meta = envelope.get("meta")
        version = meta.get("schema_version") if isinstance(meta, Mapping) else None
        return (
            bool(EnvelopeCodec.urn(envelope))
            and type(version) is int
            and version == SCHEMA_VERSION
            and isinstance(envelope.get("data"), Mapping)
            and type(envelope.get("attempts")) is int
            and has_text(envelope.get("trace_id"))
        )


def _read(raw: str | bytes) -> reading.Envelope | Poison:
    # A lone surrogate becomes invalid UTF-8, which is the right verdict for it.
    return reading.read(raw.encode(errors="surrogatepass") if isinstance(raw, str) else bytes(raw))
