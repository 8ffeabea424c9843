"""Publishes that are committed together.

They wait in memory until the block ends, so no lock is held while the caller's code runs.
"""

import threading
from collections.abc import Sequence
from typing import cast

from babelqueue.core.context import current_call
from babelqueue.core.features import Feature
from babelqueue.core.messages import Duplicates, Outgoing
from babelqueue.exceptions import BabelQueueError, ConfigurationError, LeaseLostError
from babelqueue.publishing.publisher import Publisher, RolledBack, current_transaction


class Transaction:
    def __init__(self, publisher: Publisher, ack: bool) -> None:
        transport = publisher.transport
        transport.traits.require(Feature.ATOMIC_BATCHES, "a transaction")
        if ack:
            transport.traits.require(Feature.PUBLISH_WITH_ACK, "a transaction with ack=True")
        self._publisher = publisher
        self._acknowledging = call = current_call.get() if ack else None
        if ack and not (call and call.session.transport is transport):
            raise ConfigurationError("ack=True is for a message that this app is handling")
        self._lock = threading.Lock()
        self._is_open = self._has_failed = False
        self._kept: list[tuple[Sequence[Outgoing], RolledBack | None]] = []
        self._dedupe: dict[tuple[str, str], tuple[str, RolledBack | None]] = {}

    def __enter__(self) -> None:
        self._outer = cast("Transaction | None", current_transaction.get())
        if self._acknowledging and self._outer:
            raise ConfigurationError("only the outermost transaction can have ack=True")
        self._token = current_transaction.set(self)
        self._is_open, self._has_failed = True, False
        self._kept, self._dedupe = [], {}

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        current_transaction.reset(self._token)
        self._end(commits=kind is None)

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        from babelqueue.core.threads import in_thread, long_calls

        current_transaction.reset(self._token)
        if kind is not None:
            self._end(commits=False)
            return
        try:
            await in_thread(long_calls, self._end, True)
        except BaseException:  # A cancellation may have come before the commit began.
            self._has_failed = True
            raise

    def applies_to(self, publisher: Publisher) -> bool:
        """Whether this block, or one around it, would keep or refuse what `publisher` sends."""
        if publisher is self._publisher and (self._is_open or self._has_failed):
            return True
        return self._outer is not None and self._outer.applies_to(publisher)

    def keep(self, publisher: Publisher, messages: Sequence[Outgoing]) -> Duplicates | None:
        """Hold the messages for the commit, and return the duplicates that it can foresee.

        None if `publisher` has no open transaction, as in a task that outlives the block.
        """
        with self._lock:
            if self._accepts(publisher):
                rolled_back = publisher.watch_for_rollback()
                earlier = [self._expected_original(message, rolled_back) for message in messages]
                self._kept.append((messages, rolled_back))
                return {position: id for position, id in enumerate(earlier) if id}
        return self._outer.keep(publisher, messages) if self._outer else None

    def adopt(self, inner: "Transaction") -> bool:
        with self._lock:
            if self._accepts(inner._publisher):
                self._kept += inner._kept
                self._dedupe |= inner._dedupe
                return True
        return self._outer is not None and self._outer.adopt(inner)

    def _expected_original(self, message: Outgoing, rolled_back: RolledBack | None) -> str | None:
        """Only the commit knows what is a duplicate, but `publish` must return an id now."""
        if not message.options or message.options.dedupe_key is None:
            return None
        key = message.queue, message.options.dedupe_key
        if kept := self._kept_with(key):
            return kept
        earlier = self._publisher.transport.duplicate_of(*key)
        if self._acknowledging and earlier == self._acknowledging.envelope.meta.get("id"):
            earlier = None  # The ack frees its key.
        self._dedupe[key] = earlier or message.summary.id, rolled_back
        return earlier

    def _kept_with(self, key: tuple[str, str]) -> str | None:
        id, rolled_back = self._dedupe.get(key, (None, None))
        if id and not (rolled_back and rolled_back()):
            return id
        outer = self._outer
        return outer._kept_with(key) if outer and outer._publisher is self._publisher else None

    def _accepts(self, publisher: Publisher) -> bool:
        if publisher is not self._publisher:
            return False
        if self._has_failed:
            raise BabelQueueError(
                "the message was not published, because its transaction has failed; a task that "
                "must publish anyway has to be started outside the block"
            )
        return self._is_open

    def _end(self, commits: bool) -> None:
        # Under the lock, so that a publish which is still under way learns the outcome.
        with self._lock:
            try:
                if commits:
                    self._commit()
            except BaseException:
                commits = False
                raise
            finally:
                if not commits:
                    self._has_failed = True
                self._is_open = False

    def _commit(self) -> None:
        messages = [
            message
            for kept, rolled_back in self._kept
            if not (rolled_back and rolled_back())
            for message in kept
        ]
        if call := self._acknowledging:
            if call.is_settled:
                raise LeaseLostError("the message was settled already")
            duplicates = call.session.ack_and_send(call.delivery, messages)
            call.is_settled = True
            self._publisher.announce(messages, duplicates)
        elif messages and not (self._outer and self._outer.adopt(self)):
            self._publisher.send(messages)
