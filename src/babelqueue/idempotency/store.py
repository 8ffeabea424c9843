"""What a store must do, and all that our stores have in common."""

import logging
import os
import threading
import time
from abc import abstractmethod
from datetime import timedelta
from typing import Any, Protocol, runtime_checkable

import msgspec

from babelqueue.core.cleartext import digest
from babelqueue.core.closing import Closeable
from babelqueue.core.forks import reset_after_fork
from babelqueue.core.validation import check_duration
from babelqueue.envelope.text import bounded
from babelqueue.exceptions import BabelQueueError, MessageNotFoundError
from babelqueue.idempotency.records import Record, read_record

log = logging.getLogger("babelqueue.idempotency")

TTL = timedelta(days=7)
LEASE = 30.0


@runtime_checkable
class IdempotencyStore(Protocol):
    """The ids of the messages that have been handled."""

    def seen(self, message_id: str) -> bool: ...

    def remember(self, message_id: str) -> None: ...

    def forget(self, message_id: str) -> None: ...


class Entry(msgspec.Struct, frozen=True, gc=False):
    """A claim while it has a holder; after that, the record of a finished message."""

    holder: str | None = None
    result: bytes = b"null"

    def excludes(self, holder: str | None) -> bool:
        return self.holder is None or self.holder != holder


class ClaimingStore(Closeable):
    """A store that also knows which messages are being handled now."""

    blocks = True
    """Whether its calls wait for I/O, and so must stay off an event loop."""

    _is_renewing: bool

    def __init__(self, *, ttl: float | timedelta = TTL, lease: float | timedelta = LEASE) -> None:
        """`ttl` is how long an id is remembered; `lease`, how long a claim outlives a crash."""
        self._ttl = check_duration("ttl", ttl)
        self.lease = check_duration("lease", lease)
        self._reset_renewals()
        reset_after_fork(self._reset_renewals)

    def seen(self, message_id: str, *, queue: str | None = None) -> bool:
        """Whether it has finished in `queue`, or by default in any."""
        return self._record_of(message_id, queue) is not None

    def remember(self, message_id: str) -> None:
        holder = None
        while (other := self._put(message_id, Entry(), self._ttl, holder)) and other.holder:
            holder = other.holder

    def forget(self, message_id: str) -> None:
        self._delete(message_id, None)
        self._delete(digest(message_id), None)

    def result(self, message_id: str, *, queue: str | None = None) -> Any:
        """What the handler returned, if it was wrapped with `keep_result`; otherwise None."""
        record = self._record_of(message_id, queue)
        if record is None:
            raise MessageNotFoundError(
                f"message {bounded(message_id, 100)!r} has no result: it has not finished, or its "
                "record has expired; ask `seen` first"
            )
        return record.value()

    def claim(self, key: str, holder: str) -> Entry | None:
        """None if the claim is now `holder`'s; otherwise, the entry that is in the way."""
        return self._put(key, Entry(holder), self.lease, holder)

    def start_renewing(self, key: str, holder: str) -> None:
        with self._renewal_lock:
            self._held[holder] = key
            if not self._is_renewing:
                threading.Thread(target=self._renew_all, name="bq-claims", daemon=True).start()
                self._is_renewing = True

    def stop_renewing(self, holder: str) -> None:
        self._held.pop(holder, None)

    def finish(self, key: str, holder: str, result: bytes) -> None:
        if self._put(key, Entry(None, result), self._ttl, holder):
            log.warning("a claim expired while its handler ran, so it may run twice; raise `lease`")

    def prolong(self, key: str) -> None:
        """Remember a finished message for a whole `ttl` from now."""
        self._renew(key, None)

    def release(self, key: str, holder: str) -> None:
        self._delete(key, holder)

    @abstractmethod
    def close(self) -> None:
        """Close its connections. What it remembers stays."""

    @abstractmethod
    def _get(self, key: str) -> Entry | None:
        """The entry, unless it has expired."""

    @abstractmethod
    def _put(self, key: str, entry: Entry, lifetime: float, holder: str | None) -> Entry | None:
        """Atomically write if the key is free or is `holder`'s claim; else return its entry."""

    @abstractmethod
    def _renew(self, key: str, holder: str | None) -> None:
        """Restart the entry's `_lifetime`, if its holder is `holder`."""

    @abstractmethod
    def _delete(self, key: str, holder: str | None) -> None:
        """Delete the entry, if its holder is `holder`."""

    def _lifetime(self, holder: str | None) -> float:
        return self.lease if holder else self._ttl

    def _record_of(self, key: str, queue: str | None) -> Record | None:
        """An app that encrypts fields stores the digests of its keys."""
        entry = self._get(key) or self._get(digest(key))
        if entry is None or entry.holder:
            return None
        record = read_record(entry.result)
        own_key = record.key_in(queue, key)
        return self._record_of(own_key, None) if own_key else record

    def _reset_renewals(self) -> None:
        self._held: dict[str, str] = {}
        self._renewal_lock = threading.Lock()
        self._is_renewing = False

    def _renew_all(self) -> None:
        while True:
            time.sleep(self.lease / 3)
            with self._renewal_lock:
                held = self._held.copy()
                if not held:
                    self._is_renewing = False
                    return
            for holder, key in held.items():
                try:
                    self._renew(key, holder)
                except BabelQueueError as error:
                    log.warning("a claim was not renewed: %s", error)


def log_unrecorded(error: Exception) -> None:
    """A store's error is only logged, because failing a handled message would run it again."""
    log.error("a handler's outcome was not recorded, so a duplicate will run: %s", error)


def new_holder() -> str:
    return os.urandom(12).hex()
