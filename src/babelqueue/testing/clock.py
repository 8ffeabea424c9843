"""A clock for an app's schedules that moves only when a test moves it."""

from datetime import UTC, datetime, timedelta

from babelqueue.app import BabelQueue
from babelqueue.exceptions import ConfigurationError, seconds
from babelqueue.state.registry import store_for


class ScheduleClock:
    """Publishes the ticks that it passes, for `drain` to handle.

    It keeps its own record of the schedules, so it neither sees nor changes what workers store.
    """

    def __init__(self, app: BabelQueue, start: datetime | None = None) -> None:
        if not app.features.schedules:
            raise ConfigurationError("the app has no schedules; declare them before the clock")
        self._app = app
        self._state = store_for("memory://")
        self._now = _milliseconds(datetime.now(UTC) if start is None else start)
        self._start_scheduler()

    @property
    def now(self) -> datetime:
        return datetime.fromtimestamp(self._now / 1000, UTC)

    def advance(self, by: float | timedelta, *, downtime: bool = False) -> None:
        """With `downtime`, as if no worker ran meanwhile and one started at the end."""
        self._move(self._now + round(seconds("by", by) * 1000), downtime)

    def move_to(self, moment: datetime, *, downtime: bool = False) -> None:
        if (end := _milliseconds(moment)) < self._now:
            raise ConfigurationError(f"the clock is at {self.now}, and cannot go back to {moment}")
        self._move(end, downtime)

    def _move(self, end: int, downtime: bool) -> None:
        if not downtime:
            self._run_until(end)
        self._now = end
        if downtime:
            self._start_scheduler()

    def _start_scheduler(self) -> None:
        self._scheduler = self._app.features.scheduler(lambda: self._now / 1000, self._state)
        self._run_until(self._now)

    def _run_until(self, end: int) -> None:
        while (due := self._scheduler.next_send()) <= end:
            self._now = max(self._now, due)
            self._scheduler.turn()
            if error := self._scheduler.send_error:
                raise error


def _milliseconds(moment: datetime) -> int:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise ConfigurationError(f"the clock needs a datetime with a time zone, not {moment!r}")
    return round(moment.timestamp() * 1000)
