from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from babelqueue import BabelQueue
from babelqueue.jobs.schedules.timing import timing_of
from babelqueue.testing import ScheduleClock, record

BERLIN = ZoneInfo("Europe/Berlin")
SPRING, AUTUMN = datetime(2027, 3, 28, tzinfo=UTC), datetime(2027, 10, 31, tzinfo=UTC)


def ticks(start, length, step=None, **options):
    """With `step`, a new worker starts after each one."""
    with BabelQueue("memory://") as app, record(app) as published:
        app.schedule("report", "urn:report", **options)
        clock = ScheduleClock(app, start)
        while clock.now < start + length:
            clock.advance(step or length, downtime=bool(step))
    due = [each.meta["ext"]["babelqueue"]["scheduled_at"] for each in published]
    return [datetime.fromtimestamp(each / 1000, UTC) for each in due]


def in_berlin(times):
    return [f"{each.astimezone(BERLIN):%d %H:%M %Z}" for each in times]


@pytest.mark.parametrize("step", [None, timedelta(minutes=23)], ids=["running", "restarting"])
@pytest.mark.parametrize(
    ("night", "expected"),
    [
        (SPRING, ["27 02:30 CET", "28 03:00 CEST", "29 02:30 CEST"]),
        (AUTUMN, ["30 02:30 CEST", "31 02:30 CEST", "01 02:30 CET"]),
    ],
)
def test_half_past_two_fires_once_on_both_daylight_saving_nights(night, expected, step):
    start, length = night - timedelta(days=1), timedelta(days=2, hours=6)
    found = ticks(start, length, step, cron="30 2 * * *", tz="Europe/Berlin")
    assert in_berlin(found) == expected


def test_a_worker_that_starts_in_the_repeated_hour_does_not_fire_for_the_first():
    start = AUTUMN + timedelta(minutes=70)
    found = ticks(start, timedelta(days=1, hours=1), cron="30 2 * * *", tz="Europe/Berlin")
    assert in_berlin(found) == ["01 02:30 CET"]


@pytest.mark.parametrize("night", [SPRING, AUTUMN])
@pytest.mark.parametrize(("cron", "minutes"), [("*/15 * * * *", 15), ("0 * * * *", 60)])
def test_frequent_expressions_keep_their_interval_through_both_nights(night, cron, minutes):
    start, interval = night - timedelta(hours=2), timedelta(minutes=minutes)
    found = ticks(start, timedelta(hours=6), cron=cron, tz="Europe/Berlin")
    assert found == [start + interval * n for n in range(1, 360 // minutes + 1)]


def test_cron_is_in_utc_by_default_and_may_have_seconds():
    assert ticks(SPRING, timedelta(days=1), cron="15 30 2 * * *") == [
        SPRING + timedelta(hours=2, minutes=30, seconds=15)
    ]


@pytest.mark.parametrize("late", [1, 170, 299.999])
def test_every_falls_on_multiples_of_unix_time_whenever_the_worker_starts(late):
    found = ticks(SPRING + timedelta(seconds=late), timedelta(minutes=10), every=300)
    assert found == [SPRING + timedelta(minutes=5), SPRING + timedelta(minutes=10)]


@pytest.mark.parametrize("cron", ["* * * * * *", "*/15 * * * *", "30 2 * * *", "0 0 1 1 *"])
def test_the_latest_ticks_are_the_end_of_all_of_them(cron):
    timing, last = timing_of(cron, "Europe/Berlin", None), int(AUTUMN.timestamp() + 4000) * 1000
    first = last - (600_000 if cron.count("*") == 6 else 5 * 86_400_000)
    upcoming = timing.ticks_after(first - 1)
    every_one = list(iter(lambda: min(next(upcoming), last + 1), last + 1))
    assert timing.latest(7, first, last) == every_one[-7:]
