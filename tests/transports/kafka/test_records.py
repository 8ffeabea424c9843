import pytest

from babelqueue.core.messages import Outgoing
from babelqueue.envelope.rules import INT64_MAX
from babelqueue.envelope.summary import Summary
from babelqueue.transports.kafka.records import copy_of, delivery_of, record_of


def test_the_summary_becomes_headers_and_the_timestamp():
    summary = Summary("urn:x", "trace", "id", "php", 1, 1_700_000_000_000, 0)
    record = record_of(Outgoing("q", b"body", summary, {"note": "ż"}, b"key"))
    assert dict(record.headers) == {
        "bq-job": "urn:x",
        "bq-trace-id": "trace",
        "bq-message-id": "id",
        "bq-schema-version": b"1",
        "bq-source-lang": "php",
        "bq-attempts": b"0",
        "note": "ż".encode(),
    }
    assert (record.value, record.key, record.timestamp) == (b"body", b"key", summary.created_at)


def test_what_a_record_cannot_carry_stays_in_the_body():
    record = record_of(Outgoing("q", b"", Summary("u" * 100_000)))
    assert record.headers == {}


@pytest.mark.parametrize(
    ("header", "attempts"),
    [
        (b"0", 0),
        (b"4", 4),
        (b"-2", 0),
        (b"9" * 19, INT64_MAX),
        (b"9" * 5000, None),
        (b"many", None),
        ("٣".encode(), None),
        (None, None),
    ],
)
def test_only_a_parsable_header_states_the_attempts(header, attempts):
    assert delivery_of(b"", None, {"bq-attempts": header}).attempts == attempts


def test_a_copy_keeps_foreign_headers_and_the_stated_version():
    raw = {"bq-schema-version": b"2", "bq-delay": b"5", "binary": b"\xff\x00"}
    delivery = delivery_of(b"", b"", raw)
    assert (delivery.version, list(delivery.headers)) == ("2", ["binary"])
    copy = copy_of(Outgoing("q.dlq", b"", Summary(), delivery.headers, delivery.key), delivery)
    assert dict(copy.headers) == {"bq-schema-version": b"2", "binary": b"\xff\x00"}
    assert copy.key == b""
