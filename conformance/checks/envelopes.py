"""Checks that make, encode and decode envelopes."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any

from babelqueue import BabelQueue, BabelQueueError, EnvelopeCodec
from babelqueue.exceptions import EnvelopeKeyError
from conformance.case import Case, compare
from conformance.checks.worker import QUEUE, bodies_in, work_on
from conformance.values import value_of


def accept(case: Case) -> None:
    """A body that `EnvelopeCodec.accepts` must also reach a handler."""
    body = case.body()
    try:
        envelope = EnvelopeCodec.decode(body)
    except BabelQueueError:
        envelope = {}
    valid = EnvelopeCodec.accepts(envelope)
    case.require("valid", valid)
    if not valid:
        return
    if "file" in case:
        case.require_envelope_schema(EnvelopeCodec.encode(envelope).encode())
    handled = work_on(body, urn=EnvelopeCodec.urn(envelope))["envelopes"]
    compare("the number of handler calls", 1, len(handled))
    named = case.take("expect").get("dead_letter", {})
    for seen in (envelope, *handled):
        case.observe(
            urn=EnvelopeCodec.urn(seen),
            data=seen["data"],
            attempts=seen["attempts"],
            lang=seen["meta"].get("lang"),
            schema_version=seen["meta"]["schema_version"],
            dead_letter={name: seen["dead_letter"][name] for name in named},
        )


def decode(case: Case) -> None:
    body = case.body()
    try:
        with _warnings() as warned:
            envelope = EnvelopeCodec.decode(body)
    except BabelQueueError:
        return case.observe(refused=True)
    encoded = _written(lambda: EnvelopeCodec.encode(envelope).encode()).get("body")
    return case.observe(refused=False, envelope=envelope, warnings=sorted(warned), encoded=encoded)


def encode(case: Case) -> None:
    envelope = value_of(case.take("envelope"))
    case.observe(**_written(lambda: EnvelopeCodec.encode(envelope).encode()))


def make(case: Case) -> None:
    """The codec and `publish` must both give the expected envelope."""
    urn, data = case.take("urn", "urn:x"), value_of(case.take("data", {}))
    options = {"trace_id": case.take("trace_id", None), "meta": value_of(case.take("meta", None))}

    def by_codec() -> bytes:
        return EnvelopeCodec.encode(EnvelopeCodec.make(urn, data, queue=QUEUE, **options)).encode()

    def by_app() -> bytes:
        with BabelQueue("memory://", queue=QUEUE) as app:
            app.publish(urn, data, **options)
            return bodies_in(app.transport, QUEUE)[0]

    for written in map(_written, (by_codec, by_app)):
        case.observe(**written)
        if not written["refused"]:
            case.require_envelope_schema(written["body"])


def _written(write: Callable[[], bytes]) -> dict[str, Any]:
    try:
        return {"refused": False, "body": write()}
    except EnvelopeKeyError as error:
        return {"refused": True, "pointer": error.pointer}
    except BabelQueueError:
        return {"refused": True}


@contextmanager
def _warnings() -> Iterator[list[str]]:
    """On exit, holds the first JSON pointer that each warning named."""
    logger, handler = logging.getLogger("babelqueue"), BufferingHandler(capacity=1000)
    handler.setLevel(logging.WARNING)
    pointers: list[str] = []
    logger.addHandler(handler)
    try:
        yield pointers
    finally:
        logger.removeHandler(handler)
    for text in map(logging.LogRecord.getMessage, handler.buffer):
        pointers.append(next(iter(re.findall(r"/[\w/]+", text)), text))
