import functools
import time
from dataclasses import dataclass

import pytest

from babelqueue import BabelQueue, idempotency
from babelqueue.exceptions import TransportError
from babelqueue.gdpr import AesGcmCipher, EncryptedFields
from babelqueue.transports.session import Session
from tests.support import QUICK_RETRIES

SCHEMAS = {"urn:shop:pay": {"properties": {"card": {"type": "string", "x-gdpr-sensitive": True}}}}


@dataclass
class Payment:
    card: str


def handlers(seen, observe=lambda: "ran"):
    def plain(data: Payment):
        seen.append(observe())

    async def on_loop(data: Payment):
        seen.append(observe())

    return {"plain": plain, "async": on_loop}


@pytest.mark.parametrize("kind", ["plain", "async"])
@pytest.mark.parametrize(
    ("fault", "data"), [("type", {"card": 7}), ("schema", {"card": 7}), ("key", {"card": "sealed"})]
)
def test_a_message_that_its_handler_cannot_be_given_is_kept(kind, fault, data):
    encrypted = EncryptedFields(SCHEMAS, AesGcmCipher(bytes(32)))
    schemas = {"type": None, "schema": SCHEMAS, "key": encrypted}[fault]
    app, seen = BabelQueue("memory://", schemas=schemas, **QUICK_RETRIES), []
    app.register("urn:shop:pay", handlers(seen)[kind], delivery="at-most-once")
    BabelQueue(transport=app.transport).publish("urn:shop:pay", data)
    app.run(burst=True, timeout=0.05)
    assert (seen, app.stats().dead) == ([], 1)


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_it_is_acknowledged_before_the_handler_inside_our_wrappers(kind):
    app, seen = BabelQueue("memory://", schemas=SCHEMAS), []
    handler = handlers(seen, lambda: app.stats().in_flight)[kind]
    guarded = idempotency.wrap(idempotency.InMemoryStore(), handler)
    app.register("urn:shop:pay", guarded, delivery="at-most-once")
    app.publish("urn:shop:pay", {"card": "1"})
    app.run(max_messages=1)
    assert seen == [0]


def test_it_is_acknowledged_before_the_users_decorator_around_our_wrappers(app):
    seen = []
    guarded = idempotency.wrap(idempotency.InMemoryStore(), lambda data: None)

    @functools.wraps(guarded)
    def decorated(*arguments):
        seen.append(app.stats().in_flight)
        guarded(*arguments)

    app.register("urn:shop:pay", decorated, delivery="at-most-once")
    app.publish("urn:shop:pay", {})
    app.run(max_messages=1)
    assert seen == [0]


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_without_a_confirmed_ack_nothing_runs_and_no_attempt_is_used(kind, monkeypatch):
    def refuse(self, settlement):
        raise TransportError("down")

    app, seen = BabelQueue("memory://", max_attempts=1), []
    monkeypatch.setattr(Session, "settle_now", refuse)
    app.register("urn:shop:pay", handlers(seen)[kind], delivery="at-most-once")
    app.publish("urn:shop:pay", {"card": "1"})
    app.run(max_messages=1)
    assert (seen, app.transport.size("default"), app.stats().dead) == ([], 1, 0)


def test_a_slow_ack_does_not_use_up_the_handlers_timeout(app, monkeypatch):
    settle_now, seen = Session.settle_now, []

    def settle_slowly(self, settlement):
        time.sleep(1.2)
        settle_now(self, settlement)

    monkeypatch.setattr(Session, "settle_now", settle_slowly)
    app.register("urn:shop:pay", handlers(seen)["async"], delivery="at-most-once", timeout=1)
    app.publish("urn:shop:pay", {"card": "1"})
    app.run(max_messages=1)
    assert seen == ["ran"]


def test_the_type_inside_our_wrappers_is_tried_too(app):
    store, seen = idempotency.InMemoryStore(), []
    guarded = idempotency.wrap(store, handlers(seen)["plain"], key=lambda data: "one")
    app.register("urn:shop:pay", guarded, delivery="at-most-once")
    app.publish("urn:shop:pay", {"card": 7})
    app.run(max_messages=1)
    assert (seen, app.stats().dead) == ([], 1)
