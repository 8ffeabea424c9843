import pytest
from pika import BasicProperties

from babelqueue.core.messages import Outgoing
from babelqueue.envelope.summary import Summary
from babelqueue.exceptions import UnsupportedError
from babelqueue.transports.amqp import mapping

SUMMARY = Summary("urn:x", "trace", "id", "php", 1, 5, 0)


def delivery(redelivered=False, **properties):
    return mapping.delivery_of(1, redelivered, BasicProperties(**properties), b"body")


def test_the_envelope_is_repeated_in_properties_and_wins_over_headers():
    message = Outgoing("q", b"{}", SUMMARY, {"x-attempts": "9", "tenant": "a"})
    properties = vars(mapping.message_of(message).properties)
    assert {name: value for name, value in properties.items() if value is not None} == {
        "type": "urn:x",
        "correlation_id": "trace",
        "message_id": "id",
        "app_id": "babelqueue",
        "content_type": "application/json",
        "content_encoding": "utf-8",
        "delivery_mode": 2,
        "headers": {"x-schema-version": 1, "x-source-lang": "php", "x-attempts": 0, "tenant": "a"},
    }


def test_what_a_property_cannot_hold_is_left_to_the_body():
    summary = Summary("ż" * 128, "t" * 256, "i" * 255, schema_version=2**64)
    properties = mapping.message_of(Outgoing("q", b"", summary)).properties
    assert (properties.type, properties.correlation_id, properties.headers) == (None, None, {})
    assert properties.message_id == "i" * 255


def test_a_delivery_shows_only_the_text_headers_of_users():
    headers = {"tenant": "a", "n": 1, "x-source-lang": "go", "bq-delay-3": "1", "bq-lapses": 1}
    held = delivery(True, headers=headers)
    assert (held.headers, held.lapses) == ({"tenant": "a"}, 2)


@pytest.mark.parametrize("counted", [-1, "many", None])
def test_a_nonsensical_count_of_lapses_is_none(counted):
    assert delivery(headers={"bq-lapses": counted}).lapses == 0


@pytest.mark.parametrize(("counted", "lapses"), [(2, 3), (40, 41), (2**63 - 1, 2**63 - 1)])
def test_the_mark_adds_one_to_the_header_as_far_as_a_header_can_count(counted, lapses):
    assert delivery(True, headers={"bq-lapses": counted}).lapses == lapses


def test_a_copy_drops_what_would_misroute_it_or_be_refused():
    headers = {"CC": ["other"], "x-death": [{}], "big": "x" * 130_000, "x-schema-version": 2}
    held = delivery(headers=headers, user_id="someone", priority=3, expiration="5", type="urn:x")
    copy_of = mapping.copy_of(held, "q").properties
    dead = mapping.updated_copy(held, Outgoing("q.dlq", b"", Summary(), held.headers)).properties
    for copy in copy_of, dead:
        assert copy.headers == {"x-schema-version": 2}
        assert (copy.user_id, copy.priority, copy.type) == (None, 3, "urn:x")
    assert (copy_of.expiration, dead.expiration) == ("5", None)


@pytest.mark.parametrize(
    "headers", [{"CC": "a"}, {"bq-lapses": "1"}, {"ż" * 128: "a"}, {"a": "x" * 130_000}]
)
def test_headers_that_cannot_travel_are_refused(headers):
    with pytest.raises(UnsupportedError):
        mapping.check_headers(headers)
