"""The options of `schedule`."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Literal, TypedDict

Missed = Literal["once", "skip", "all"]


class MessageOptions(TypedDict, total=False):
    """Those of `publish` that suit a message which is sent many times."""

    queue: str | None
    key: str | bytes | None
    headers: Mapping[str, str] | None
    meta: Mapping[str, Any] | None
    priority: int | None
    ttl: float | timedelta | None
    track: bool | None


class ScheduleOptions(MessageOptions, total=False):
    cron: str | None
    """Five fields, or six with seconds first."""
    tz: str | None
    """The time zone of `cron`, such as "Europe/Berlin". By default UTC."""
    every: float | timedelta | None
    """Ticks fall on its multiples in Unix time."""
    missed: Missed
    """What to publish for the ticks that fell in downtime. By default "once"."""
    max_missed: int
    """With `missed="all"`, how many of the latest missed ticks to publish. By default 100."""
    overlap: bool
    """False skips a tick while the previous run is unfinished."""
