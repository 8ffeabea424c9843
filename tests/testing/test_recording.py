from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest

from babelqueue import BabelQueue
from babelqueue.exceptions import DuplicateIdError
from babelqueue.testing import record


@pytest.fixture
def app():
    with BabelQueue("memory://") as app:
        yield app


def test_a_recording_has_what_consumers_will_get(app):
    data = {"items": (1, 2)}
    with record(app) as published:
        message_id = app.publish("urn:a", data, queue="q", delay=5, key="k", headers={"h": "1"})
        data.clear()
    message = published.assert_published("urn:a", {"items": [1, 2]}, queue="q")
    assert (message.id, message.delay, message.key) == (message_id, 5, b"k")
    assert (message.headers, app.stats("q").delayed) == ({"h": "1"}, 1)


def test_only_what_was_sent_during_the_block_is_recorded(app):
    app.publish("urn:before", {}, id="taken", dedupe_key="once")
    with record(app) as published:
        app.publish("urn:repeat", {}, dedupe_key="once")
        with pytest.raises(DuplicateIdError), app.transaction():
            app.publish("urn:refused", {}, id="taken")
        app.publish_many("urn:sent", [{}, {}])
    app.publish("urn:after", {})
    assert [message.urn for message in published] == ["urn:sent"] * 2


@pytest.mark.parametrize(
    ("urn", "data", "queue"),
    [("urn:b", None, None), ("urn:a", {}, None), ("urn:a", {"n": 1}, "q"), ("urn:a", None, None)],
)
def test_anything_but_one_match_fails_and_lists_what_there_is(app, urn, data, queue):
    with record(app) as published:
        app.publish_many("urn:a", [{"n": 1}, {"n": 2}])
    with pytest.raises(AssertionError, match=r"'urn:a' to 'default': {'n': 2}"):
        published.assert_published(urn, data, queue=queue)


@dataclass
class Order:
    total: Decimal
    days: tuple[date, ...]


@pytest.mark.parametrize("kind", [Order, dict])
def test_a_typed_payload_matches_what_it_was_written_as(app, kind):
    days = (date(2027, 1, 2),)
    with record(app) as published:
        app.publish("urn:a", Order(Decimal("1.10"), days))
        app.publish("urn:a", Order(Decimal("2.20"), days))
    found = published.assert_published("urn:a", kind(total=Decimal("1.10"), days=days))
    assert found.data == {"total": "1.10", "days": ["2027-01-02"]}
    with pytest.raises(AssertionError, match="0 messages match"):
        published.assert_published("urn:a", kind(total=Decimal(3), days=days))
