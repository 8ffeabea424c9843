"""Checks of idempotency, payload schemas and redrive, each around the worker on `memory://`."""

import json
from functools import partial, reduce
from operator import getitem

from babelqueue import InMemoryTransport, idempotency, schema
from babelqueue.redrive import redrive as redrive_queue
from conformance.case import Case, Fields, compare
from conformance.checks.worker import QUEUE, URN, bodies_in, work_on
from conformance.values import body_of


def dedup_key(case: Case) -> None:
    body, store = case.body(), idempotency.InMemoryStore()
    envelope = json.loads(body)
    case.require("expected_key", reduce(getitem, case.take("key_field").split("."), envelope))
    work_on(body, urn=envelope["job"], wrap=partial(idempotency.wrap, store))
    compare("whether the store has seen the key", True, store.seen(case.take("expected_key")))


def sequence(case: Case) -> None:
    store, runs = idempotency.InMemoryStore(), 0
    for delivery in map(Fields, case.take("deliveries")):
        id, outcome = delivery.take("meta_id"), delivery.take("outcome", "ok")
        if delivery.take("forget_before", False):
            store.forget(id)
        body = body_of({"job": URN, "trace_id": "shared", "meta": {"id": id}})
        seen = work_on(body, handler=outcome, wrap=partial(idempotency.wrap, store))
        delivery.require("expect_effect", "run" if seen["calls"] else "skip")
        failed = seen["calls"] and outcome == "throw"
        compare("the settlement", ["retry" if failed else "ack"], seen["settled"])
        delivery.refuse_unread()
        runs += seen["calls"]
    case.require("expected_effects", runs)


def payload_schema(case: Case) -> None:
    """`schema.check` and a handler under `schema.wrap` must agree."""
    data, provider = case.take("data"), schema.MapProvider({URN: case.schema})
    case.require("valid", schema.check(provider, URN, data) is None)
    seen = work_on(body_of({"job": URN, "data": data}), wrap=partial(schema.wrap, provider, URN))
    case.require("valid", seen["calls"] == 1)


def redrive(case: Case) -> None:
    with InMemoryTransport() as memory:
        dead_letters = memory.dead_letter_queue(QUEUE)
        memory.publish(dead_letters, case.body())
        to_queue, bypass = case.take("to_queue", None), case.take("bypass", False)
        redrive_queue(memory, dead_letters, to_queue=to_queue, bypass=bypass, timeout=0)
        arrived = memory.pop(case.take("arrives_on", QUEUE), timeout=0)
        case.observe(
            body=arrived and arrived.body.encode(),
            headers=arrived and arrived.headers,
            left=len(bodies_in(memory, dead_letters)),
        )
