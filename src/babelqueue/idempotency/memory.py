"""A store for one process."""

import threading
import time
from collections import OrderedDict
from datetime import timedelta

from babelqueue.core.forks import reset_after_fork
from babelqueue.core.validation import check_count
from babelqueue.idempotency.store import TTL, ClaimingStore, Entry


class InMemoryStore(ClaimingStore):
    """Remembers the latest `max_size` ids, until the process ends."""

    blocks = False

    def __init__(self, *, ttl: float | timedelta = TTL, max_size: int = 100_000) -> None:
        super().__init__(ttl=ttl)
        self._max_size = check_count("max_size", max_size)
        # Each entry is paired with its expiry. Claims are apart, so that none is ever evicted.
        self._finished: OrderedDict[str, tuple[Entry, float]] = OrderedDict()
        self._drop_claims()
        reset_after_fork(self._drop_claims)

    def close(self) -> None:
        pass

    def _get(self, key: str) -> Entry | None:
        with self._lock:
            return self._live(key, time.monotonic())

    def _put(self, key: str, entry: Entry, lifetime: float, holder: str | None) -> Entry | None:
        now = time.monotonic()
        with self._lock:
            other = self._live(key, now)
            if other and other.excludes(holder):
                return other
            self._claims.pop(key, None)
            self._finished.pop(key, None)
            (self._claims if entry.holder else self._finished)[key] = entry, now + lifetime
            if len(self._finished) > self._max_size:
                self._finished.popitem(last=False)
        return None

    def _renew(self, key: str, holder: str | None) -> None:
        entries = self._claims if holder else self._finished
        with self._lock:
            if key in entries and entries[key][0].holder == holder:
                entries[key] = entries.pop(key)[0], time.monotonic() + self._lifetime(holder)

    def _delete(self, key: str, holder: str | None) -> None:
        with self._lock:
            if holder is None:
                self._finished.pop(key, None)
            elif self._is_held_by(key, holder):
                del self._claims[key]

    def _live(self, key: str, now: float) -> Entry | None:
        found = self._claims.get(key) or self._finished.get(key)
        return found[0] if found and found[1] > now else None

    def _is_held_by(self, key: str, holder: str) -> bool:
        return key in self._claims and self._claims[key][0].holder == holder

    def _drop_claims(self) -> None:
        self._lock = threading.Lock()
        self._claims: dict[str, tuple[Entry, float]] = {}
