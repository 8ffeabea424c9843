"""What a run of jobs does. Each number is one task for a producer, and decides what that is."""

from enum import StrEnum

MAX_ATTEMPTS = 3
RATE, WINDOW = 10, 1.0
SLOTS, SLOT_LEASE = 2, 3.0
DEBOUNCE_LEASE = 10.0
LIMITED_JOBS = 6
UPDATES = 4
SCHEDULES = {"interval": 250, "cron": 1000}
"""The milliseconds between each one's ticks."""

MEMBERS = ["ok", "also ok", "fails", "fails once", "parent", "slow"]
ADDED_BY = {"parent": ["child", "other child"], "child": ["grandchild"]}
ALL_MEMBERS = MEMBERS + [each for added in ADDED_BY.values() for each in added]
TRACKED = [
    "ok",
    "fails once",
    "fails",
    "cancelled at once",
    "cancelled waiting",
    "cancelled running",
]


class Kind(StrEnum):
    TRACKED = "urn:chaos:tracked"
    RATE = "urn:chaos:rate"
    CONCURRENCY = "urn:chaos:concurrency"
    DEBOUNCED = "urn:chaos:debounced"
    MEMBER = "urn:chaos:member"
    THEN = "urn:chaos:then"
    TICK = "urn:chaos:tick"


_TASKS = [
    *[(Kind.TRACKED, part) for part in TRACKED],
    *[(kind, "") for kind in (Kind.RATE, Kind.CONCURRENCY, Kind.DEBOUNCED, Kind.MEMBER)],
]


def task_of(number):
    """Its kind, and which sort of tracked job. Both producers get every kind."""
    return _TASKS[number // 2 % len(_TASKS)]


def key_of(kind, number):
    """Tasks from both producers share each key of a limit, and together exceed it."""
    return number // {Kind.RATE: 40, Kind.CONCURRENCY: 100}.get(kind, 1)


def is_batch_cancelled(number):
    return number // 20 % 4 == 3


def fails(part, attempt):
    """A parent fails once, after it has added its members."""
    return part == "fails" or (part in ("fails once", "parent") and attempt == 1)


def seconds_of(kind, number, part):
    if kind is Kind.CONCURRENCY:
        is_long = number % 500 == 214 and part == "0"  # so that its slot must be renewed
        return 1.5 * SLOT_LEASE if is_long else 0.05
    if kind is Kind.DEBOUNCED:
        return 0.05
    return {"cancelled running": 1.0, "slow": 0.1}.get(part, 0)
