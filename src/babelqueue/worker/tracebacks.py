"""Makes the tracebacks of an outage cheap, when every message fails in the same place."""

import time
import traceback
from collections.abc import Callable, Hashable
from types import TracebackType
from typing import Any

LOGGED_EACH_MINUTE = 5
_MOST_REMEMBERED = 256
_CAUSED = "\nThe above exception was the direct cause of the following exception:\n\n"
_INTERRUPTED = "\nDuring handling of the above exception, another exception occurred:\n\n"

_Position = tuple[str, str, int, int]
"""A frame's file, function, line and instruction."""


_formatted: dict[tuple[_Position, ...], str] = {}


def format_traceback(error: BaseException) -> str:
    """The text of `traceback.format_exception`. Frames that were seen before cost little."""
    # With no frames, this works out only the chain and each error's own lines.
    link = traceback.TracebackException.from_exception(error, limit=0, compact=True)
    each: Any = error
    text = ""
    while not isinstance(each, BaseExceptionGroup):
        text = _format_frames(each.__traceback__) + "".join(link.format_exception_only()) + text
        if link.__cause__:
            link, each, text = link.__cause__, each.__cause__, _CAUSED + text
        elif link.__context__ and not link.__suppress_context__:
            link, each, text = link.__context__, each.__context__, _INTERRUPTED + text
        else:
            return text
    return "".join(traceback.format_exception(error))


class TracebackQuota:
    """Lets each traceback into the log only a few times a minute. A race may let one more in."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._counts: dict[Hashable, int] = {}
        self._ends_at = 0.0

    def allows(self, error: BaseException, level: int) -> bool:
        """Tracebacks are the same if their errors have the same types and frames.

        Each level has its own quota, since a log handler may take only the higher ones.
        """
        now = self._clock()
        if now >= self._ends_at or len(self._counts) > _MOST_REMEMBERED:
            self._counts, self._ends_at = {}, now + 60
        key: list[object] = [level]
        for each in _chain(error):
            key.append(type(each))
            # Without the instruction, which changes as Python optimises a call.
            key += [position[:3] for position in _positions(each.__traceback__)]
        count = self._counts[tuple(key)] = self._counts.get(tuple(key), 0) + 1
        return count <= LOGGED_EACH_MINUTE


def _format_frames(frames: TracebackType | None) -> str:
    positions = _positions(frames)
    if (text := _formatted.get(positions)) is None:
        if len(_formatted) >= _MOST_REMEMBERED:
            _formatted.clear()
        lines = "".join(traceback.format_tb(frames))
        text = _formatted[positions] = lines and f"Traceback (most recent call last):\n{lines}"
    return text


def _positions(frames: TracebackType | None) -> tuple[_Position, ...]:
    positions = []
    while frames:
        code = frames.tb_frame.f_code
        positions.append((code.co_filename, code.co_name, frames.tb_lineno, frames.tb_lasti))
        frames = frames.tb_next
    return tuple(positions)


def _chain(error: BaseException) -> list[BaseException]:
    """The error, and those that it is chained to or groups. A chain can be a circle."""
    errors, seen = [error], {id(error)}
    for each in errors:
        grouped = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for linked in (each.__cause__, each.__context__, *grouped):
            if linked is not None and id(linked) not in seen:
                seen.add(id(linked))
                errors.append(linked)
    return errors
