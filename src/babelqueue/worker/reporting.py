"""The log lines for deliveries that did not simply succeed."""

import logging
import threading
import time

from babelqueue.core.context import Skip
from babelqueue.core.messages import Action, Settlement
from babelqueue.envelope.text import bounded
from babelqueue.exceptions import Reject, Retry, Snooze, UnknownUrnError
from babelqueue.worker.tracebacks import TracebackQuota

log = logging.getLogger("babelqueue.worker")

_DELIBERATE = (Retry, Reject, Snooze, Skip, UnknownUrnError)
_TAKEN_ELSEWHERE_AFTER = 5.0
"""A retry this long overdue, in a run that found its queue empty, went to another worker."""


class WaitingRetries:
    """The retries that a finite run has scheduled on one queue, and not seen again."""

    def __init__(self, queue: str) -> None:
        self._queue = queue
        self._lock = threading.Lock()
        self._due: dict[str, list[float]] = {}
        """By message id, which other producers may leave out or repeat."""

    def add(self, message_id: str, delay: float) -> None:
        with self._lock:
            self._due.setdefault(message_id, []).append(time.monotonic() + delay)

    def came_back(self, message_id: str) -> None:
        with self._lock:
            if others := self._due.pop(message_id, [])[1:]:
                self._due[message_id] = others

    def report(self) -> None:
        with self._lock:
            waits = [due - time.monotonic() for times in self._due.values() for due in times]
        if waits := [max(wait, 0) for wait in waits if wait > -_TAKEN_ELSEWHERE_AFTER]:
            log.warning(
                "this run leaves %s waiting on %r; the next is due in %.1f s",
                "1 retry" if len(waits) == 1 else f"{len(waits)} retries",
                self._queue,
                min(waits),
            )


def report(queue: str, settlement: Settlement, tracebacks: TracebackQuota) -> None:
    error = settlement.cause
    level, fate = _fate(settlement)
    if not log.isEnabledFor(level):
        return
    summary = settlement.summary()
    message_id, urn = bounded(summary.id, 100), bounded(summary.urn, 300)
    deliberate = isinstance(error, _DELIBERATE) and not error.__cause__
    is_repeated = error is not None and not deliberate and not tracebacks.allows(error, level)
    log.log(
        level,
        "%s on %r %s: %s%r%s",
        f"message {message_id!r} ({urn!r})" if urn else "a message",
        queue,
        fate,
        "" if error is None else f"{type(error).__name__} ",
        settlement.error,
        " (traceback as before)" if is_repeated else "",
        exc_info=None if deliberate or is_repeated else error,
        extra={"queue": queue, "message_id": message_id, "urn": urn},
    )


def _fate(settlement: Settlement) -> tuple[int, str]:
    copy = settlement.copy
    match settlement.action:
        case Action.RETRY if copy:
            attempt = copy.summary.attempts
            wait = round(copy.delay, 2)
            return logging.WARNING, f"failed attempt {attempt} and runs again in {wait:.10g} s"
        case Action.DEAD_LETTER if copy:
            return logging.ERROR, f"goes to {copy.queue!r}"
        case Action.RELEASE if type(settlement.cause) is Snooze:
            return logging.INFO, f"runs again in {round(settlement.delay, 2):.10g} s"
        case Action.ACK if isinstance(settlement.cause, Skip):
            return logging.INFO, "is skipped"
        case Action.RELEASE:
            return logging.INFO, "is left for another worker"
        case Action.ACK if settlement.is_expired:
            return logging.WARNING, "has expired, and is dropped"
        case Action.LEAVE:
            return logging.ERROR, "is left to the broker's redrive policy"
    return logging.ERROR, "is dropped"
