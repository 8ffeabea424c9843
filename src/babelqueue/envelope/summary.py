"""The few envelope fields that brokers repeat in their own headers and properties."""

from msgspec import Struct

from babelqueue.envelope.reading import Envelope, read
from babelqueue.envelope.text import well_formed


class Summary(Struct, gc=False):
    """Empty or None where the body does not say. Its text is always valid UTF-8."""

    urn: str = ""
    trace_id: str = ""
    id: str = ""
    lang: str = ""
    schema_version: int | None = None
    created_at: int | None = None
    attempts: int | None = None


def summarize(body: bytes) -> Summary:
    envelope = read(body, empty_array_as_object=True)
    return summary_of(envelope) if isinstance(envelope, Envelope) else Summary()


def summary_of(envelope: Envelope) -> Summary:
    meta = envelope.meta
    return Summary(
        well_formed(envelope.job),
        well_formed(envelope.trace_id),
        well_formed(meta.get("id") or ""),
        well_formed(meta.get("lang") or ""),
        meta.get("schema_version"),
        meta.get("created_at"),
        envelope.attempts,
    )
