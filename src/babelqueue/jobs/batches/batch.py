"""`app.batch` and `app.batch_handle`."""

import logging
import threading
import time
from typing import Any, Self, Unpack

from babelqueue.core.context import current_call
from babelqueue.core.threads import in_thread, long_calls, short_calls
from babelqueue.envelope.ids import new_id
from babelqueue.exceptions import BabelQueueError, ConfigurationError
from babelqueue.jobs.batches import records
from babelqueue.jobs.batches.finishing import THENS, Then
from babelqueue.jobs.batches.members import MemberSender
from babelqueue.jobs.batches.records import HEADS, BatchState, BatchStatus, Change, head_key
from babelqueue.jobs.batches.recovery import end_block
from babelqueue.jobs.job import Target, urn_of
from babelqueue.jobs.runs import READ_VALID_FOR, Run
from babelqueue.jobs.store import JobStore
from babelqueue.publishing.options import PublishOptions
from babelqueue.publishing.publisher import Publication, Publisher

log = logging.getLogger("babelqueue.jobs")

_first_member_lock = threading.Lock()


class BatchHandle:
    """One batch, from any process."""

    def __init__(self, batch_id: str, store: JobStore, publisher: Publisher) -> None:
        self.id = batch_id
        self._store = store
        self._publisher = publisher

    def status(self) -> BatchStatus:
        (record,) = self._store.state.get([head_key(self.id)])
        return records.status_of(self.id, HEADS.decode(record))

    def cancel(self) -> bool:
        """Skip the waiting members, and ask running ones to stop. False if it has ended."""
        change = Change(self.id, cancel=True)
        records.apply(self._store, [change])
        if is_cancelled := bool(change.head and change.head.is_cancelled):
            time.sleep(READ_VALID_FOR)  # Until then, a worker may go by what it read before.
        return is_cancelled

    def add(self, target: Target, data: Any, **options: Unpack[PublishOptions]) -> str:
        """Add a member, from the handler of another. It counts only if that handler succeeds."""
        message_id, is_full = self._sender().add(target, data, **options)
        if is_full:
            self._flush()
        return message_id

    async def aadd(self, target: Target, data: Any, **options: Unpack[PublishOptions]) -> str:
        message_id, is_full = self._sender().add(target, data, **options)
        if is_full:
            await in_thread(long_calls, self._flush)
        return message_id

    async def astatus(self) -> BatchStatus:
        return await in_thread(short_calls, self.status)

    async def acancel(self) -> bool:
        return await in_thread(short_calls, self.cancel)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"

    def _sender(self) -> MemberSender:
        call = current_call.get()
        run: Run | None = call.delivery.run if call else None
        if not (run and run.member and run.member.batch == self.id) or run.state:
            raise ConfigurationError(
                "members are added inside the batch's `with` block, or by the handler of a member"
            )
        with _first_member_lock:
            sender: MemberSender = run.new_members or MemberSender(self.id, self._publisher)
            run.new_members = sender
        return sender

    def _flush(self) -> None:
        self._sender().flush()


class Batch(BatchHandle):
    """A block in which members are added. `then` cannot be published before it has ended."""

    def __init__(
        self,
        store: JobStore,
        publisher: Publisher,
        then: Target | None,
        data: Any,
        queue: str | None,
        ttl: float,
    ) -> None:
        super().__init__(new_id(), store, publisher)
        self._ttl = ttl
        self._members: MemberSender | None = None
        self._then: Then | None = None
        if then is not None:
            # Encoded now, so that a bad payload is refused here and not in some worker.
            publication = Publication(publisher, urn_of(then), {"queue": queue})
            message = publication.messages({} if data is None else data)[0]
            urn, trace_id = message.summary.urn, message.summary.trace_id
            self._then = Then(urn, publication.queue, trace_id, dict(message.headers), message.body)

    def __enter__(self) -> Self:
        if self._members:
            raise ConfigurationError("a batch's block can be entered only once")
        then = self._then
        urn, message, queue = (then.urn, THENS.encode(then), then.queue) if then else ("", b"", "")
        records.create(self._store, self.id, urn, message, self._ttl, queue)
        self._members = MemberSender(self.id, self._publisher)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        assert self._members
        try:
            self._members.close(send=kind is None)
        except BaseException:
            self._abandon()
            raise
        if kind is not None:
            self._abandon()
        else:
            end_block(self._store, self._publisher, change := self._change("running"))
            self._note_declared(change)

    async def __aenter__(self) -> Self:
        return await in_thread(long_calls, self.__enter__)

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        await in_thread(long_calls, self.__exit__, kind)

    def _sender(self) -> MemberSender:
        call = current_call.get()
        member = call and call.delivery.run and call.delivery.run.member
        if self._members and not (member and member.batch == self.id):
            return self._members
        return super()._sender()

    def _flush(self) -> None:
        sender = self._sender()
        sender.flush()
        if sender is self._members:
            self._declare(None)

    def _change(self, state: BatchState | None) -> Change:
        assert self._members
        sent = self._members.sent.copy()
        return Change(self.id, sent=sent, queues=set(self._members.queues), state=state)

    def _declare(self, state: BatchState | None) -> None:
        records.apply(self._store, [change := self._change(state)])
        self._note_declared(change)

    def _note_declared(self, change: Change) -> None:
        assert self._members
        if change.head is None:
            raise BabelQueueError(
                f"batch {self.id!r} expired before its block ended; raise its ttl"
            )
        for part in change.sent:
            self._members.sent.pop(part, None)

    def _abandon(self) -> None:
        try:
            self._declare("abandoned")
        except BabelQueueError as error:
            log.warning("the members that batch %r has sent will still run: %s", self.id, error)
