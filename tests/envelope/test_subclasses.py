"""A subclass of a type that we write is published as its base type."""

import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pendulum
import pytest
from django.utils.safestring import SafeString

from babelqueue import BabelQueue
from babelqueue.exceptions import InvalidPayloadError
from tests.envelope.test_writing import BOXES, written


def pair(base, *arguments):
    return type(f"Own{base.__name__}", (base,), {})(*arguments), base(*arguments)


KEYS = [
    pair(str, "text"),
    pair(int, 2**70),
    pair(float, 1.5),
    pair(bytes, b"ab"),
    pair(Decimal, "1.10"),
    pair(UUID, "0" * 32),
    pair(datetime, 2027, 1, 2, 3, 4, 5, 6, UTC),
    pair(time, 1, 2, 3, 4, UTC),
    (SafeString("<b>"), "<b>"),
    (pendulum.date(2027, 1, 2), date(2027, 1, 2)),
    (pendulum.time(1, 2), time(1, 2)),
    (pendulum.duration(years=1, days=-3, seconds=5), timedelta(362, 5)),
    (pendulum.datetime(2027, 1, 2) - pendulum.datetime(2027, 1, 3, 5), timedelta(hours=-29)),
    (
        pendulum.datetime(2027, 10, 31, 2, 30, tz="Europe/Paris", fold=1),
        datetime(2027, 10, 31, 2, 30, tzinfo=ZoneInfo("Europe/Paris"), fold=1),
    ),
]
VALUES = [
    *KEYS,
    *(pair(base, [1]) for base in (list, tuple, set, frozenset, bytearray)),
    pair(dict, {"a": 1}),
]


def data_of(payload):
    return json.loads(written(payload))["data"]


@pytest.mark.parametrize("box", BOXES)
@pytest.mark.parametrize(("own", "base"), VALUES)
def test_a_value_is_written_as_its_base(box, own, base):
    assert data_of(box(value=[own, None])) == data_of(box(value=[base, None]))


@pytest.mark.parametrize("box", BOXES)
@pytest.mark.parametrize(("own", "base"), KEYS)
def test_a_key_is_written_as_its_base(box, own, base):
    assert data_of(box(value={own: None})) == data_of(box(value={base: None}))


@pytest.mark.parametrize("base", ["text", 7, 1.5, Decimal("1.10")])
def test_what_a_subclass_prints_is_not_its_value(base):
    masked = type("Masked", (type(base),), {"__str__": lambda self: "***"})
    assert data_of({"value": masked(base)}) == data_of({"value": base})


@pytest.mark.parametrize("box", BOXES)
@pytest.mark.parametrize("bad", [pair(float, "nan"), pair(Decimal, "NaN"), pair(int, 10**400)])
def test_a_subclass_is_refused_where_its_base_is(box, bad):
    with pytest.raises(InvalidPayloadError, match=r"^/data/value is (nan|not a finite|too large)"):
        written(box(value=bad[0]))


def test_a_missing_time_is_not_written_as_a_real_one():
    class NotATime(datetime):
        __hash__ = None

        def __eq__(self, other):
            return False

    with pytest.raises(InvalidPayloadError, match=r"^/data/at is a NotATime"):
        written({"at": NotATime(1, 1, 1)})


def test_options_may_be_subclasses_too():
    text = SafeString("text")
    with BabelQueue("memory://") as app:
        app.publish(text, {}, queue=text, id=text, trace_id=text, key=text, headers={text: text})
        app.publish(text, {}, queue=text, meta={"ext": text})
        message = app.transport.pop("text", 0)
    assert (json.loads(message.body)["meta"]["id"], message.headers) == ("text", {"text": "text"})
