"""Screening changes nothing but speed: the same bytes, room and errors as a plain walk gives."""

import enum
import math
import random
import sys
from collections import OrderedDict, UserString
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pytest
from msgspec import Raw

from babelqueue.envelope import values, writing
from babelqueue.envelope.rules import MAX_DEPTH
from babelqueue.envelope.screening import room_after
from babelqueue.exceptions import BabelQueueError, InvalidPayloadError


class Colour(enum.StrEnum):
    RED = "red"


class Ratio(float):
    pass


@dataclass
class Box:
    value: object


LARGEST = int(sys.float_info.max)
SOUND = [
    *(None, True, 0, -7, 2**64, 1.5, -1e300, "", "null", "東京", "x" * 90, b"ab"),
    *(Decimal("1.10"), date(2020, 1, 2), datetime(2020, 1, 2), UUID(int=1)),
]
DOUBTFUL = [
    *(math.nan, math.inf, -math.inf, sys.float_info.max, LARGEST, LARGEST + 1, -(10**400)),
    *(Decimal("NaN"), Decimal("sNaN"), Decimal("-Infinity"), Decimal("1e999"), "\udc80"),
    *(Raw(b"1.10"), Raw(b"{"), Raw(b"1e999"), Colour.RED, Ratio(2), Ratio("nan"), object()),
    *({1}, {math.nan}, Box(1), Box(math.inf), OrderedDict(a=math.nan), timedelta(1), bytearray(2)),
    *({1: 1}, {1: 1, "1": 2}, {None: 1}, {"\udc80": 1}, {Colour.RED: 1}, {UserString("a"): 1}),
    *("y" * 5_000, {"k" * 5_000: 1}),
]


def any_value(rng, depth, doubt):
    if rng.random() < doubt:
        return rng.choice(DOUBTFUL)
    if depth <= 0 or rng.random() < 0.7:
        return rng.choice(SOUND)
    return records(rng, depth - 1, doubt, rng.choice([0, 1, 2, 13]))


def records(rng, depth, doubt, count):
    names, is_ragged = ["a", "bb", "ccc"][: rng.randrange(4)], rng.random() < 0.5
    rows = [
        {name: any_value(rng, depth, doubt) for name in names if rng.random() > is_ragged / 3}
        for _ in range(count)
    ]
    if rng.random() < 0.3:
        rows = [rng.choice([list, tuple])(row.values()) for row in rows]
    return rng.choice([rows, tuple(rows), {f"id-{n}": row for n, row in enumerate(rows)}])


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except BabelQueueError as error:
        return type(error), str(error)
    except (*values.UNWRITABLE, values.PayloadTooLargeError) as error:
        return type(error), vars(error)


def outcomes(data, room):
    body = outcome(writing.serialise, {"data": data}, room, True)
    left = outcome(values.inspect, data, room, 1) if isinstance(body, bytes) else None
    return body, left, outcome(writing.serialise, {"data": data}, room)


def assert_same_as_a_plain_walk(data, room):
    screened = outcomes(data, room)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(values, "_SCREENED_FROM", math.inf)
        assert screened == outcomes(data, room)
    return screened[0]


def compare_random_payloads(seed, count):
    rng, written = random.Random(seed), 0
    for _ in range(count):
        data = {"rows": records(rng, rng.randrange(3), rng.choice([0, 0.003, 0.03]), 14)}
        room = rng.choice([2**20, 2**20, 4_000])
        left = outcome(values.inspect, data, room, 1, False, False)
        if isinstance(left, int) and rng.random() < 0.3:
            room -= left + rng.randrange(2)  # It just fits, or just does not.
        written += isinstance(assert_same_as_a_plain_walk(data, room), bytes)
    return written


def test_random_records_fare_as_in_a_plain_walk():
    assert 100 < compare_random_payloads(seed=0, count=300) < 250


@pytest.mark.parametrize("value", SOUND + DOUBTFUL, ids=lambda value: type(value).__name__)
def test_one_odd_value_among_records_fares_as_in_a_plain_walk(value):
    for last in value, {"a": value}, {"a": [1, value, -math.pi]}:
        assert_same_as_a_plain_walk({"rows": [*[{"a": 1}] * 20, last]}, 4_000)


def test_sound_records_need_no_walk():
    assert room_after([{"a": SOUND}] * 20, 2**20, 1) is not None


@pytest.mark.parametrize("extra", [-3, -2, -1, 0])
def test_nesting_is_limited_at_the_same_depth(extra):
    nested = []
    for _ in range(MAX_DEPTH + extra):
        nested = [nested]
    result = assert_same_as_a_plain_walk({"rows": [[]] * 20 + [nested]}, 2**20)
    assert isinstance(result, bytes) == (extra < -2)


def test_records_that_contain_themselves_are_refused():
    rows = [{}] * 20
    rows.append({"rows": rows})
    with pytest.raises(InvalidPayloadError, match="contains itself"):
        writing.serialise({"data": {"rows": rows}}, 2**20)


@pytest.mark.parametrize(
    "leaf", [[], ["x" * 10**6], {"x" * 10**6: 1}], ids=["empty", "text", "name"]
)
@pytest.mark.parametrize("levels", [2, 30])
def test_shared_values_cannot_multiply_until_they_fill_the_memory(leaf, levels):
    rows = leaf
    for _ in range(levels):
        rows = [rows] * 1_000
    with pytest.raises(BabelQueueError, match="larger than the limit"):
        writing.serialise({"data": {"rows": rows}}, 2**16)
