import json

import pytest

from babelqueue import BabelQueue, InMemoryTransport
from babelqueue import redrive as module
from babelqueue.core.messages import Delivery
from babelqueue.envelope import records
from babelqueue.exceptions import ConfigurationError
from babelqueue.redrive import describe, iter_redrive, redrive
from babelqueue.replay import bypass_external_effects, is_replay

BODY = b'{"job":"urn:a","trace_id":"t","data":{},"meta":{"id":"m","queue":"first"},"attempts":0}'
BLOCK = records.block("failed", "q", 3, 2.0, error="boom", exception="Oops", traceback="line 1")
RECORD = records.failure_record(BODY, BLOCK)
FOREIGN = b"""{
  "dead_letter": {"reason": "failed", "failed_at": "noon", "original_queue": "q", "lang": "go"},
  "urn": "urn:a", "attempts": 5, "data": {"n": 1.0}
}"""


def holding(*bodies, **options):
    transport = InMemoryTransport()
    for body in bodies:
        transport.publish("dlq", body, **options)
    return transport


def test_a_failure_is_described_in_full_and_its_repr_shows_no_content():
    letter = describe(Delivery(RECORD, None))
    assert (letter.id, letter.trace_id, letter.urn, letter.reason) == ("m", "t", "urn:a", "failed")
    assert (letter.error, letter.exception, letter.traceback) == ("boom", "Oops", "line 1")
    assert (letter.failed_at, letter.attempts, letter.original_queue) == (2000, 3, "q")
    assert letter.envelope == json.loads(RECORD)
    assert "boom" not in repr(letter)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xff\xfe",
        b"[1]",
        b"{ }",
        b'{ "job":"urn:a", "data":[1] ,"n":1e400,"n":"dead_letter" }',
        b'{"dead_letter":1}',
        b'{"meta":"\\udc80"}',
        b"[" * 5000,
    ],
    ids=lambda body: repr(body[:20]),
)
def test_poison_gives_back_the_bytes_that_arrived(body):
    record = records.poison_record(body, records.block("poison", "q", 0, 1.0, error="why"))
    letter = describe(Delivery(record, None))
    assert (letter.body, letter.reason, letter.error) == (body, "poison", "why")
    bare = describe(Delivery(body, None))
    assert (bare.body, bare.reason, bare.envelope) == (body, "poison", None)


def test_a_reason_header_stands_in_for_a_record():
    letter = describe(Delivery(BODY, None, {"bq-dead-letter-reason": "boom"}))
    assert (letter.reason, letter.error, letter.original_queue) == ("failed", "boom", "first")


def test_another_sdks_record_is_redriven_whatever_its_layout():
    transport = holding(FOREIGN)
    assert redrive(transport, "dlq").redriven == 1
    assert transport.pop("q").body == '{"job":"urn:a","attempts":0,"data":{"n": 1.0}}'


@pytest.mark.parametrize(
    ("body", "why"),
    [
        (b'{"job":"urn:a"}', "which queue"),
        (b'{"job":"urn:a","meta":{"queue":"dlq"}}', "which queue"),
        (b'{"job":"urn:a","meta":{"queue":"a\\nb"}}', "printable"),
        (b'{"job":"urn:a","meta":{"queue":"q","schema_version":2}}', "version '2'"),
    ],
)
def test_what_cannot_go_stays_and_holds_up_nothing(body, why):
    transport = holding(body, RECORD)
    result = redrive(transport, "dlq", max=1)
    assert why in result.items[0].why_skipped
    assert (result.redriven, result.skipped, transport.size("dlq")) == (1, 1, 1)


def test_a_filter_cannot_alter_what_is_sent():
    transport = holding(RECORD)
    redrive(transport, "dlq", select=lambda envelope: envelope["data"].update(n=1) or True)
    assert transport.pop("q").body.encode() == BODY


def test_items_are_bounded_and_the_counts_are_not(monkeypatch):
    monkeypatch.setattr(module, "MAX_ITEMS", 2)
    result = redrive(holding(*[RECORD] * 5), "dlq")
    assert (result.redriven, len(result.items)) == (5, 2)


def test_where_sees_poison_too():
    items = iter_redrive(holding(b"junk", RECORD), "dlq", where=lambda d: d.exception == "Oops")
    assert [item.why_skipped for item in items] == ["not selected", ""]


def test_only_a_redrive_with_bypass_is_a_replay():
    app = BabelQueue(transport=holding(RECORD, headers={"bq-replay-bypass": "1"}), queue="q")
    seen = []
    app.register("urn:a", lambda data: seen.append(bypass_external_effects(lambda: "sent")))
    redrive(app.transport, "dlq")
    app.consume(max_messages=1)
    assert seen == ["sent"]
    assert not is_replay()


async def never(envelope):
    return False


@pytest.mark.parametrize(
    "options",
    [
        {"max": -1},
        {"max": "2"},
        {"to_queue": ""},
        {"to_queue": "dlq"},
        {"select": never},
        {"select": "urn:a"},
        {"timeout": -1},
    ],
)
def test_a_wrong_argument_moves_nothing(options):
    transport = holding(RECORD)
    with pytest.raises(ConfigurationError):
        redrive(transport, "dlq", **options)
    assert transport.size("dlq") == 1
