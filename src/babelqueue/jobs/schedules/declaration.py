"""A schedule as the code declares it, and its checks."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, cast

import msgspec
from msgspec import Struct

from babelqueue.core.routes import check_urn
from babelqueue.core.validation import check_choice, check_count, check_flag
from babelqueue.envelope import writing
from babelqueue.envelope.text import has_text
from babelqueue.exceptions import ConfigurationError, InvalidPayloadError
from babelqueue.jobs.job import Job, Target, urn_of
from babelqueue.jobs.schedules.options import MessageOptions, Missed, ScheduleOptions
from babelqueue.jobs.schedules.timing import Timing, timing_of

_LONGEST_NAME = 200
_MOST_MISSED = 1_000


class Rules(Struct, frozen=True, array_like=True):
    """Which ticks are published."""

    timing: Timing
    missed: Missed
    max_missed: int
    overlap: bool


class Schedule(Struct, frozen=True):
    name: str
    urn: str
    data: bytes
    """JSON, so that a later change to the caller's object has no effect."""
    rules: Rules
    options: MessageOptions

    def add_to(self, schedules: dict[str, "Schedule"]) -> None:
        if schedules.setdefault(self.name, self) != self:
            raise ConfigurationError(f"there is already a schedule named {self.name!r}")

    def __repr__(self) -> str:
        return f"<Schedule {self.name!r}>"


def declare(name: str, target: Target, data: Any, options: ScheduleOptions) -> Schedule:
    if not (has_text(name) and name.isprintable() and len(name) <= _LONGEST_NAME):
        raise ConfigurationError(
            f"a schedule's name must be printable text of up to {_LONGEST_NAME} characters, "
            f"not {name!r:.100}"
        )
    with naming(name):
        known = ScheduleOptions.__optional_keys__
        if unknown := options.keys() - known:
            raise ConfigurationError(
                f"there is no option {min(unknown)!r}; the options are {', '.join(sorted(known))}"
            )
        if callable(target) and not isinstance(target, Job):
            raise ConfigurationError("its target must be a URN, or a function under @app.job")
        urn = check_urn(urn_of(target))
        written = writing.serialise({"data": {} if data is None else writing.as_object(data)})
        payload = msgspec.json.decode(written, type=dict[str, msgspec.Raw])["data"]
        given = {key: it for key, it in options.items() if key in MessageOptions.__optional_keys__}
        if isinstance(target, Job) and given.get("queue") is None:
            given["queue"] = target.options.get("queue")
        message_options = cast(MessageOptions, deepcopy(given))
        return Schedule(name, urn, bytes(payload), _rules_of(options), message_options)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Makes a refusal say which schedule it is about."""
    try:
        yield
    except (ConfigurationError, InvalidPayloadError) as error:
        error.args = (f"schedule {name!r}: {error}",)
        raise


def _rules_of(options: ScheduleOptions) -> Rules:
    timing = timing_of(options.get("cron"), options.get("tz"), options.get("every"))
    missed, overlap = options.get("missed", "once"), options.get("overlap", True)
    check_choice("missed", missed, ("once", "skip", "all"))
    if "max_missed" in options and missed != "all":
        raise ConfigurationError('max_missed applies only to missed="all"')
    if (most := check_count("max_missed", options.get("max_missed", 100))) > _MOST_MISSED:
        raise ConfigurationError(f"max_missed can be at most {_MOST_MISSED:,}, not {most:,}")
    if not check_flag("overlap", overlap) and missed == "all":
        raise ConfigurationError(
            'missed="all" publishes several ticks at once, which overlap=False would skip; to run '
            "them one at a time, give the handler a ConcurrencyLimit(1) instead"
        )
    return Rules(timing, missed, most, bool(overlap))
