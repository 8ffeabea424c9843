"""Checks that hand a body to the app's worker, on `memory://`."""

import json
from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

from babelqueue import BabelQueue, EnvelopeCodec
from babelqueue.core.signatures import Handler
from babelqueue.transports.base import Transport
from conformance.case import Case, Failed, Fields
from conformance.checks.recording import RecordingTransport

QUEUE = "orders"
URN = "urn:x"
SUITE_DEFAULTS: dict[str, Any] = {"max_attempts": 3, "retry_backoff": 0}
"""The other SDKs' defaults, which the cases take for granted."""


def deliver(case: Case) -> None:
    case.observe(**work_on(case.body(), **worker_options(case)))


def verdict(case: Case) -> None:
    """The codec and the worker must both find this identity, or both find poison."""
    body = case.body()
    poison = EnvelopeCodec.poison_cause(body) is not None
    case.observe(
        poison=poison, identity=None if poison else EnvelopeCodec.urn(EnvelopeCodec.decode(body))
    )
    seen = work_on(body, options={"on_unknown_urn": "dead_letter"})
    (envelope,) = seen["envelopes"] + [json.loads(record) for record in seen["dead_letters"]]
    poison = not seen["envelopes"] and envelope["dead_letter"]["reason"] == "poison"
    case.observe(poison=poison, identity=None if poison else envelope["job"])


def backoff(case: Case) -> None:
    """The delays that the worker asks for after a message's n-th failure."""
    body = body_with(attempts=case.take("failure") - 1)
    options = {"max_attempts": 2**62, **case.take("options")}
    delays = [
        float(work_on(body, handler="throw", options=options)["delay"])
        for _ in range(case.take("samples", 1))
    ]
    case.observe(seconds=delays[0], least=min(delays), most=max(delays))


def body_with(attempts: int) -> bytes:
    return json.dumps({"job": URN, "attempts": attempts}).encode()


def worker_options(case: Fields) -> dict[str, Any]:
    """The members of a case that set up `consume`."""
    names = ("handler", "options", "deliveries")
    return {name: case.take(name) for name in names if name in case}


def work_on(
    body: bytes, transport: RecordingTransport | None = None, **worker: Any
) -> dict[str, Any]:
    """Queue `body`, run a worker, and return everything that can be observed afterwards."""
    with transport or RecordingTransport() as memory:
        memory.publish(QUEUE, body)
        seen = consume(memory, QUEUE, **worker)
        settlements = list(memory.settlements)
        return seen | {
            "settled": [settlement.action.value for settlement in settlements],
            "delay": float(settlements[-1].delay),
            "delayed": memory.admin.count(QUEUE).delayed,
            "ready": bodies_in(memory, QUEUE),
            "dead_letters": bodies_in(memory, f"{QUEUE}.dlq"),
        }


def consume(
    transport: Transport,
    queue: str,
    *,
    urn: str = URN,
    handler: str = "ok",
    options: Mapping[str, Any] = {},
    deliveries: int = 1,
    wrap: Callable[[Handler], Handler] | None = None,
) -> dict[str, Any]:
    """Run a worker, and return what its handler saw."""
    if handler not in ("ok", "throw", "mutate"):
        raise Failed(f"the runner does not understand the handler {handler!r}")
    calls: list[tuple[Any, ...]] = []

    def handle(data: dict[str, Any], meta: dict[str, Any], envelope: dict[str, Any]) -> None:
        calls.append(tuple(map(copy, (data, meta, envelope))))
        if handler == "mutate":
            for received in (data, meta, envelope):
                received["mutated"] = True
        if handler != "ok":
            raise TimeoutError("boom")

    app = BabelQueue(transport=transport, queue=queue, **{**SUITE_DEFAULTS, **options})
    app.register(urn, wrap(handle) if wrap else handle)
    app.consume(max_messages=deliveries, timeout=5, handle_signals=False)
    return {
        "calls": len(calls),
        "data": [data for data, _, _ in calls],
        "meta": [meta for _, meta, _ in calls],
        "envelopes": [envelope for _, _, envelope in calls],
        "attempts": [envelope.get("attempts") for _, _, envelope in calls],
    }


def bodies_in(transport: Transport, queue: str) -> list[bytes]:
    messages = iter(lambda: transport.pop(queue, timeout=0), None)
    return [message.body.encode(errors="surrogateescape") for message in messages]
