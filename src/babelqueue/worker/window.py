"""How much a worker may hold, shared by the pumps of all its queues.

Reserving ahead makes batches, and batches make speed; but what one worker holds, no other can
run. So the window is the number of lanes plus about a tenth of a second of their work.
"""

import threading
import time
from collections import deque
from collections.abc import Sequence

from babelqueue.transports.messages import SUSPECT_LAPSES, Action, Delivery, Settlement
from babelqueue.worker.settings import Settings
from babelqueue.worker.throttle import Breaker, Pacing
from babelqueue.worker.tray import Tray

LOOKAHEAD_SECONDS = 0.1
MAX_LOOKAHEAD = 1_000
MAX_BYTES = 2 * 2**20


class Window:
    def __init__(
        self, trays: Sequence[Tray], settings: Settings, breaker: Breaker | None, quota: float
    ) -> None:
        self.deliveries = 0
        self._trays = trays
        self._concurrency = concurrency = settings.concurrency
        self._pacing = Pacing(settings.rate_limit) if settings.rate_limit else None
        self._breaker = breaker
        self._quota = quota
        self._lock = threading.Lock()
        self._line: deque[Tray] = deque()
        self._isolated: Tray | None = None
        self._pace = self._unknown_pace = 2 * LOOKAHEAD_SECONDS * concurrency
        self._progress_at = time.monotonic()

    def record(self, started: float) -> None:
        """For a lane that finished a delivery. A lost update here is harmless."""
        self._progress_at = now = time.monotonic()
        self._pace += (now - started - self._pace) * 0.1

    def room(self, tray: Tray) -> int:
        """How many `tray`'s pump may reserve now. Pumps that must wait are served in turn."""
        with self._lock:
            load = self._load()
            allowed = self._allowed(load)
            if self._isolated:
                return int(self._isolated is tray and load == 0 and allowed > 0)
            lookahead = self._lookahead()
            if sum(each.bytes for each in self._trays) > MAX_BYTES:
                lookahead = 0
            free = min(self._concurrency + lookahead - load, allowed)
            if tray not in self._line:
                self._line.append(tray)
            # Waiting for half the lookahead keeps batches large; taking only half overlaps
            # the next reserve with the work on this one.
            batch = max(lookahead // 2, 1)
            if free < min(batch, max(allowed, 1)):
                return 0
            first = self._line[0] is tray
            if first:
                self._line.popleft()
            if self._line:
                self._line[0].ring()
            return int(min(free, self._concurrency + batch)) if first else 0

    def step_aside(self, tray: Tray) -> None:
        """For a pump that cannot reserve, so that it holds up no other."""
        with self._lock:
            if tray in self._line:
                self._line.remove(tray)
            if self._isolated is tray and not tray.load:
                self._isolated = None

    def admit(self, tray: Tray, reserved: Sequence[Delivery]) -> int:
        """How many of `reserved`, from the first, may run. The rest must be released."""
        suspect = next((at for at, d in enumerate(reserved) if d.lapses >= SUSPECT_LAPSES), None)
        with self._lock:
            load = self._load()
            if self._isolated and self._isolated is not tray:
                count = 0
            elif suspect is None:
                self._isolated, count = None, len(reserved)
            else:
                self._isolated, count = tray, 1 if suspect == load == 0 else suspect
            count = int(min(count, self._quota))
            self._quota -= count
            if self._pacing:
                self._pacing.spend(count)
            if sum(each.unfinished() for each in self._trays) < self._concurrency:
                # A lane is free, so the time since the last result says nothing of handlers.
                self._progress_at = time.monotonic()
            tray.load += count
        return count

    def collect(self, tray: Tray) -> list[Settlement]:
        with self._lock:
            finished, release = tray.collect(), Action.RELEASE
            unseen = sum([not each.error for each in finished if each.action is release])
            self._quota += unseen
            self.deliveries += len(finished) - unseen
        return finished

    def take_back_surplus(self, tray: Tray, *, everything: bool) -> list[Delivery]:
        """Unstarted deliveries that would wait too long here, now that handlers are slower."""
        waiting = len(tray.unstarted)
        if not waiting and not everything:
            return []
        patience = min(max(2 * self._pace, 2.5 * LOOKAHEAD_SECONDS), 1.0)
        if waiting and time.monotonic() - self._progress_at > patience:
            self._pace, everything = max(self._pace, self._unknown_pace), True
        keep = self._concurrency + self._lookahead()
        if not everything and waiting <= 3 * keep:
            return []
        return self._refund(tray, tray.take_back(None if everything else waiting - keep))

    def take_back_halted(self, tray: Tray) -> list[Delivery]:
        taken = tray.take_back_halted()
        if len(taken) > self._concurrency + self._lookahead() // 4:
            self._pace *= 2  # Look less far ahead, or every failure of one key returns a window.
        return self._refund(tray, taken)

    def is_spent(self) -> bool:
        with self._lock:
            return self._quota == 0 and self._load() == 0

    def has_been_quiet(self, seconds: float) -> bool:
        since = time.monotonic() - seconds
        with self._lock:
            return self._load() == 0 and all(
                tray.quiet_since is not None and tray.quiet_since <= since for tray in self._trays
            )

    def _allowed(self, load: int) -> float:
        allowed = min(self._quota, self._pacing.allowance()) if self._pacing else self._quota
        if self._breaker and self._breaker.is_open:
            return 0 if load or self._breaker.is_pausing() else min(allowed, 1)
        return allowed

    def _refund(self, tray: Tray, taken: list[Delivery]) -> list[Delivery]:
        with self._lock:
            tray.load -= len(taken)
            self._quota += len(taken)
        return taken

    def _load(self) -> int:
        return sum(tray.load for tray in self._trays)

    def _lookahead(self) -> int:
        return int(min(self._concurrency * LOOKAHEAD_SECONDS / (self._pace + 1e-9), MAX_LOOKAHEAD))
