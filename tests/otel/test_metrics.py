import time

from babelqueue import EnvelopeCodec
from babelqueue.otel.metrics import MAX_SENT_URNS
from babelqueue.testing import drain

URN = "messaging.babelqueue.urn"


def totals(sdk, name):
    return {point.attributes[URN]: point.value for point in sdk.points(name)}


def test_each_outcome_is_counted_by_queue_and_urn(sdk, app):
    sdk.instrument(app)
    app.register("urn:good", lambda data: None)
    app.register("urn:bad", lambda data: 1 / 0)
    app.publish_many("urn:good", [{}, {}])
    app.publish("urn:bad", {})
    app.transport.publish("orders", "poison")
    app.consume(max_messages=6, timeout=20)

    assert totals(sdk, "messaging.client.sent.messages") == {"urn:good": 2, "urn:bad": 1}
    consumed = totals(sdk, "messaging.client.consumed.messages")
    assert consumed == {"urn:good": 2, "urn:bad": 3, "_OTHER": 1}
    assert totals(sdk, "babelqueue.retried.messages") == {"urn:bad": 2}
    assert totals(sdk, "babelqueue.dead_lettered.messages") == {"urn:bad": 1, "_OTHER": 1}
    runs = sdk.points("messaging.process.duration")
    assert {(p.attributes[URN], p.attributes.get("error.type"), p.count) for p in runs} == {
        ("urn:good", None, 2),
        ("urn:bad", "ZeroDivisionError", 3),
    }
    assert {point.attributes["messaging.destination.name"] for point in runs} == {"orders"}


def test_time_in_the_queue_is_measured_once_and_is_never_negative(sdk, app):
    sdk.instrument(app).register("urn:a", lambda data: 1 / 0)
    for age in (3600, -3600):
        envelope = EnvelopeCodec.make("urn:a", {})
        envelope["meta"]["created_at"] = int(time.time() - age) * 1000
        app.transport.publish("orders", EnvelopeCodec.encode(envelope))
    drain(app, raise_errors=False)
    (point,) = sdk.points("babelqueue.queue.duration")
    assert (point.count, point.min) == (2, 0)
    assert 3600 <= point.max < 7200


def test_unknown_urns_share_one_label(sdk, app):
    sdk.instrument(app)
    for n in range(20):
        app.transport.publish("orders", f'{{"job":"urn:unknown:{n}"}}')
    drain(app, raise_errors=False)
    assert totals(sdk, "messaging.client.consumed.messages") == {"_OTHER": 60}
    assert totals(sdk, "babelqueue.dead_lettered.messages") == {"_OTHER": 20}
    assert len(sdk.points("messaging.process.duration")) == 1


def test_the_labels_of_sent_urns_are_bounded(sdk, app):
    sdk.instrument(app)
    for n in range(MAX_SENT_URNS + 5):
        app.publish(f"urn:{n}", {})
    sent = totals(sdk, "messaging.client.sent.messages")
    assert (len(sent), sent["_OTHER"]) == (MAX_SENT_URNS + 1, 5)


def test_a_message_that_the_worker_finds_expired_is_counted(sdk, app):
    sdk.instrument(app).register("urn:a", print)
    envelope = EnvelopeCodec.make("urn:a", {})
    envelope["meta"]["ext"] = {"babelqueue": {"expires_at": 1}}
    app.transport.publish("orders", EnvelopeCodec.encode(envelope))
    drain(app)
    assert totals(sdk, "babelqueue.expired.messages") == {"urn:a": 1}
