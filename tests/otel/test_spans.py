import asyncio
import hashlib

import pytest
from opentelemetry import trace
from opentelemetry.trace import SpanKind, StatusCode

from babelqueue import BabelQueue, EnvelopeCodec, headers_from_context, otel
from babelqueue.exceptions import ConfigurationError, InvalidPayloadError, PublishError
from babelqueue.gdpr import AesGcmCipher, EncryptedFields
from tests.servers.base import free_port

UUID = "7b3f9c2a-e41d-4f88-9b2a-1c0d5e6f7a8b"


def ignore(data):
    pass


def run(app):
    return app.consume(burst=True, timeout=0.05)


def assert_chain(*spans):
    assert [span.parent.span_id for span in spans[1:]] == [s.context.span_id for s in spans[:-1]]
    assert len({span.context.trace_id for span in spans}) == 1


@pytest.mark.parametrize("flavour", ["plain", "async", "plain beside async"])
def test_a_chain_of_messages_is_one_trace(sdk, app, flavour):
    async def on_loop(data):
        await asyncio.sleep(0)
        await app.apublish("urn:second", {})

    sdk.instrument(app)
    app.register("urn:first", lambda data: app.publish("urn:second", {}))
    app.register("urn:second", ignore)
    if flavour != "plain":
        app.register("urn:first" if flavour == "async" else "urn:unused", on_loop, replace=True)
    message_id = app.publish("urn:first", {})
    app.consume(max_messages=2, timeout=20)

    sends, handlings = sdk.spans("send orders"), sdk.spans("process orders")
    assert_chain(sends[0], handlings[0], sends[1], handlings[1])
    assert (sends[0].parent, sends[0].kind) == (None, SpanKind.PRODUCER)
    assert handlings[0].kind == SpanKind.CONSUMER
    for span, operation in ((sends[0], "send"), (handlings[0], "process")):
        assert dict(span.attributes).items() >= {
            ("messaging.system", "sqlite"),
            ("messaging.operation.type", operation),
            ("messaging.destination.name", "orders"),
            ("messaging.message.id", message_id),
            ("messaging.message.conversation_id", otel.uuid_of(span.context.trace_id)),
            ("messaging.babelqueue.urn", "urn:first"),
        }
    assert not trace.get_current_span().get_span_context().is_valid


@pytest.mark.parametrize("broker", ["redis", "rabbitmq", "kafka", "sqs"])
def test_traceparent_crosses_each_broker_and_survives_a_retry(sdk, server_url, queue, broker):
    url = server_url(broker) + (f"?group_id={queue}" if broker == "kafka" else "")
    with sdk.instrument(BabelQueue(url, queue=queue)) as app:
        app.transport.admin.setup(queue, app.dead_letter_queue_of(queue))
        app.register("urn:a", lambda data, meta, envelope: 1 / envelope["attempts"])
        app.publish("urn:a", {})
        app.consume(max_messages=2, timeout=30)
    send, failure, success = sdk.spans()
    assert_chain(send, failure)
    assert_chain(send, success)
    assert failure.attributes["error.type"] == "ZeroDivisionError"
    assert [failure.status.status_code, success.status.is_ok] == [StatusCode.ERROR, True]
    assert "ZeroDivisionError" in failure.events[0].attributes["exception.stacktrace"]


@pytest.mark.parametrize("by_hand", [False, True])
def test_without_room_for_headers_the_trace_id_correlates(sdk, redis_url, queue, by_hand):
    with BabelQueue(f"{redis_url}?laravel=1", queue=queue) as app:
        if by_hand:
            app.register("urn:a", otel.wrap_handler(sdk.tracer, ignore))
            otel.publish(sdk.tracer, app, "urn:a", {})
        else:
            sdk.instrument(app).register("urn:a", ignore)
            app.publish("urn:a", {})
        app.consume(max_messages=1, timeout=20)
    producer, consumer = sdk.spans()
    assert producer.context.trace_id == consumer.context.trace_id


def test_tracing_gives_way_when_the_users_headers_fill_sqs(sdk, server_url, queue):
    headers = dict.fromkeys("abcd", "1")
    with sdk.instrument(BabelQueue(server_url("sqs"), queue=queue)) as app:
        app.transport.admin.setup(queue, app.dead_letter_queue_of(queue))
        app.publish("urn:a", {}, headers=headers)
        arrived = app.transport.pop(queue, 20).headers
    assert arrived.items() >= headers.items()
    assert "traceparent" not in arrived


@pytest.mark.parametrize("headers", [{}, {"traceparent": "00-nonsense"}])
def test_a_foreign_message_joins_the_trace_of_its_trace_id(sdk, app, headers):
    sdk.instrument(app).register("urn:a", ignore)
    body = EnvelopeCodec.encode(EnvelopeCodec.make("urn:a", {}, trace_id=UUID))
    app.transport.publish("orders", body, headers=headers)
    app.transport.publish("orders", '{"job":"urn:a"}')
    with sdk.tracer.start_as_current_span("around the worker"):
        run(app)
    joined, alone = sdk.spans("process")
    assert otel.uuid_of(joined.context.trace_id) == UUID
    assert alone.parent is None


def test_tracestate_travels_on_and_the_chain_keeps_its_trace_id(sdk, app):
    sdk.instrument(app).register("urn:a", lambda data: app.publish("urn:b", {}, queue="next"))
    headers = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "vendor=7"}
    app.publish("urn:a", {}, headers=headers, trace_id="order-7")
    run(app)
    with app.receive("next") as message:
        assert message.trace_id == "order-7"
        assert message.headers["tracestate"] == "vendor=7"
        assert "a" * 32 in message.headers["traceparent"]


def test_a_receive_block_is_a_consumer_span(sdk, app):
    sdk.instrument(app).publish("urn:a", {})
    with pytest.raises(KeyError), app.receive():
        app.publish("urn:b", {})
        raise KeyError
    first, follow_up, consumer = sdk.spans()
    assert_chain(first, consumer, follow_up)
    assert (consumer.name, consumer.attributes["error.type"]) == ("process orders", "KeyError")


def test_each_payload_has_one_span_however_many_subscribers(sdk, caplog):
    with sdk.instrument(BabelQueue("memory://", subscribers={"default": ["a", "b"]})) as app:
        ids = app.publish_many("urn:a", [{}, {}, {}])
    assert [span.attributes["messaging.message.id"] for span in sdk.spans()] == ids
    assert not caplog.records


def test_a_transaction_has_spans_only_if_it_commits(sdk, app):
    sdk.instrument(app)
    with pytest.raises(KeyError), app.transaction():
        app.publish("urn:a", {})
        raise KeyError
    with app.transaction():
        app.publish("urn:a", {})
        assert not sdk.spans()
    assert len(sdk.spans()) == 1


def test_a_refused_or_unconfirmed_publish_is_an_error_span(sdk):
    with sdk.instrument(BabelQueue(f"redis://127.0.0.1:{free_port()}")) as app:
        with pytest.raises(InvalidPayloadError):
            app.publish("urn:a", {"n": float("nan")})
        with pytest.raises(PublishError):
            app.publish("urn:a", {})
    kinds = [span.attributes["error.type"] for span in sdk.spans()]
    assert kinds == ["InvalidPayloadError", "PublishError"]
    (point,) = sdk.points("messaging.client.sent.messages")
    assert point.attributes["error.type"] == "PublishError"


def test_an_error_that_cannot_be_printed_still_ends_its_span(sdk, app):
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    def fail(data):
        raise Unprintable

    sdk.instrument(app).register("urn:a", fail, max_attempts=1)
    app.publish("urn:a", {})
    run(app)
    assert (app.stats().dead, sdk.spans("process")[0].status.is_ok) == (1, False)


def test_without_an_sdk_messages_are_as_they_would_be_untraced(app):
    seen = []
    otel.instrument(app, tracer_provider=trace.NoOpTracerProvider())
    app.register(
        "urn:a", lambda data, meta, e: seen.append((e["trace_id"], headers_from_context()))
    )
    app.publish_many("urn:a", [{}, {}])
    app.publish("urn:a", {}, trace_id=UUID)
    otel.publish(trace.NoOpTracer(), app, "urn:a", {})
    run(app)
    assert len({trace_id for trace_id, _ in seen}) == 4
    assert [headers for _, headers in seen] == [{}] * 4


def test_instrumenting_twice_is_refused(sdk, app):
    with pytest.raises(ConfigurationError, match="already"):
        otel.instrument(sdk.instrument(app))


@pytest.mark.parametrize("is_async", [False, True])
def test_spans_made_by_hand_are_named_as_in_the_other_sdks(sdk, app, is_async):
    def plain(data):
        sdk.tracer.start_span("inside").end()

    async def on_loop(data):
        await asyncio.sleep(0)
        plain(data)

    app.register("urn:a", otel.wrap_handler(sdk.tracer, on_loop if is_async else plain))
    message_id = otel.publish(sdk.tracer, app, "urn:a", {})
    run(app)
    producer, inside, consumer = sdk.spans()
    assert_chain(producer, consumer, inside)
    assert (producer.name, consumer.name) == ("publish urn:a", "process urn:a")
    assert dict(consumer.attributes) == {
        "messaging.system": "sqlite",
        "messaging.operation": "process",
        "messaging.destination.name": "orders",
        "messaging.message.id": message_id,
        "messaging.message.conversation_id": otel.uuid_of(producer.context.trace_id),
        "messaging.babelqueue.attempts": 0,
    }


@pytest.mark.parametrize("text", [UUID, UUID.upper(), UUID.replace("-", "")])
def test_a_uuid_is_its_own_trace_id(text):
    assert otel.uuid_of(otel.trace_id_of(text)) == UUID


@pytest.mark.parametrize("text", ["", "order-7", "0" * 32, f"{{{UUID}}}", f"{UUID}\n"])
def test_any_other_trace_id_is_hashed(text):
    assert f"{otel.trace_id_of(text):032x}" == hashlib.sha256(text.encode()).hexdigest()[:32]


EMAIL = "ada@example.com"


@pytest.fixture
def fields():
    schemas = {"urn:a": {"properties": {"email": {"x-gdpr-sensitive": True}}}}
    return EncryptedFields(schemas, AesGcmCipher(bytes(32)))


def test_a_failed_publish_does_not_record_the_error_that_its_handler_had_caught(sdk, fields):

    def handler(data):
        try:
            int(data["email"])
        except ValueError:
            app.publish(" ", {})

    with sdk.instrument(BabelQueue("memory://", schemas=fields)) as app:
        app.register("urn:a", handler, max_attempts=1)
        app.publish("urn:a", fields.encrypted("urn:a", {"email": EMAIL}))
        run(app)
    assert not sdk.spans("send")[-1].status.is_ok
    assert not any(EMAIL in span.to_json() for span in sdk.spans())


def test_an_encrypted_field_stays_out_of_spans(sdk, fields):
    with sdk.instrument(BabelQueue("memory://", schemas=fields)) as app:
        app.register("urn:a", lambda data: int(data["email"]), max_attempts=1)
        app.publish("urn:a", fields.encrypted("urn:a", {"email": EMAIL}))
        run(app)
    assert not sdk.spans("process")[0].status.is_ok
    assert not any(EMAIL in span.to_json() for span in sdk.spans())


def test_an_encrypted_field_stays_out_of_spans_made_by_hand(sdk, fields):

    def handler(data):
        try:
            int(data["email"])
        except ValueError:
            otel.publish(sdk.tracer, app, " ", {})

    with BabelQueue("memory://", schemas=fields) as app:
        app.register("urn:a", otel.wrap_handler(sdk.tracer, handler), max_attempts=1)
        app.publish("urn:a", fields.encrypted("urn:a", {"email": EMAIL}))
        run(app)
    assert [span.status.is_ok for span in sdk.spans()] == [False, False]
    assert not any(EMAIL in span.to_json() for span in sdk.spans())
