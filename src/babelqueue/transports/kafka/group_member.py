"""A member of the consumer group: the one thread that fetches, commits and rebalances.

It runs beside the worker, so that no handler is too slow for the group, and so that it can keep a
revoked partition until the worker has settled what it holds from there.
"""

import math
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from babelqueue.core.forks import keep_after_fork
from babelqueue.exceptions import ConsumerLostError, TransportError
from babelqueue.transports.kafka.clients import fetch
from babelqueue.transports.kafka.committer import Committer
from babelqueue.transports.kafka.errors import REBALANCING, explain, is_fatal, is_outage
from babelqueue.transports.kafka.offset_tracker import PendingRecord
from babelqueue.transports.kafka.record_buffer import RECORD_OVERHEAD, MemoryBudget, RecordBuffer
from babelqueue.transports.kafka.records import (
    GROUP_HEADER,
    delivery_of,
    headers_of,
    is_for_another_group,
    marked_topic,
)
from babelqueue.transports.kafka.settings import Settings, log
from babelqueue.transports.kafka.topics import TopicIds

_RECORD_BYTES = 2_000
"""A generous guess at the memory of a record, to turn bytes into a number to fetch."""
_MIN_FETCH = 500
"""The fewest records to ask for, since each fetch is followed by a commit."""
_TICK = 0.05
_COMMIT_EVERY = 0.1
_COMMIT_LATE_AFTER = 0.2
_MAX_REPEATS = 1_000
"""How many records may have run without a commit, and so run again after a crash."""
_PROBE_EVERY = 0.2
_SHORT_POLLS_FOR = 0.2
"""Nothing can interrupt a poll, so for this long after a request for a commit, polls are short."""
_POLL_FULL_EVERY = 0.5
"""Only a poll notices a rebalance. Pausing throws the client's prefetch away, so a full buffer
takes one record a poll for as long as it is shrinking."""
_BETWEEN_GENERATIONS = (KafkaError.REBALANCE_IN_PROGRESS, KafkaError.ILLEGAL_GENERATION)
_LAST_COMMIT_SECONDS = 2.0
"""A group refuses commits while it completes a rebalance, so the last is retried this long."""
_ASSIGN_SECONDS = 10.0
"""Two heartbeats of `group.protocol=consumer`, in which a dead member's partitions reach us."""


class GroupMember:
    """Other threads use the public attributes and methods, while they hold `changed`."""

    def __init__(self, settings: Settings, topic: str, budget: MemoryBudget) -> None:
        self.changed = threading.Condition()
        self.buffer = RecordBuffer(budget)
        self.problem: TransportError | None = None
        self.renewed_at = 0.0
        """A rebalance waits for held records only while their holder keeps renewing them."""
        self.wants_unstarted_back = False
        self._settings = settings
        self._topic = topic
        self._group = settings.require_group()
        self._budget = budget
        budget.buffers.add(self.buffer)
        self._client = settings.consumer(self._group, len(budget.buffers), error_cb=self._on_error)
        self._committer = Committer(self._client, topic, TopicIds(settings), self.changed)
        self._partitions = self._committer.owned
        self._silent_partitions: set[int] = set()
        """Partitions that have given us neither a record nor their end."""
        self._unfinished_partitions: set[int] = set()
        """Partitions that have records beyond those fetched."""
        self._unlisted: list[PendingRecord] = []
        """Fetched records. They go out only once a commit lists them, so that a crash counts."""
        self._has_joined = self._is_paused = self._is_stopping = False
        self._joining_since = time.monotonic()
        self._commits_asked = self._commits_done = 0
        self._asked_at = self._committed_at = self._polled_at = self._size_at_poll = 0.0
        self.thread = threading.Thread(target=self._run, name=f"kafka-{topic}", daemon=True)
        keep_after_fork(self)
        self.thread.start()

    def is_starting(self) -> bool:
        """Whether the topic may have records, even if the buffer is empty."""
        is_fetching = bool(self._silent_partitions) and not self._is_paused
        return (
            not (self._has_joined or self._is_unassigned()) or is_fetching or bool(self._unlisted)
        )

    def has_backlog(self) -> bool:
        is_fetching = bool(self._unfinished_partitions) and not self._is_paused
        return is_fetching or self.is_starting() or self.buffer.has_ready()

    def allowance(self, limit: int) -> int:
        """How many of `limit` may go out now, so that a crash repeats at most `_MAX_REPEATS`."""
        held, uncommitted = len(self.buffer.held), self.buffer.uncommitted
        if uncommitted and time.monotonic() - self._committed_at > _COMMIT_LATE_AFTER:
            return 0
        return min(limit, max(max(limit, _MAX_REPEATS - held) - uncommitted, 0))

    def note_settled(self) -> None:
        """Bound the repeats when records that wait behind keys take a worker past `allowance`."""
        if self.buffer.uncommitted >= _MAX_REPEATS // 4 and len(self.buffer.held) > _MAX_REPEATS:
            self.ask_for_commit()
            self.wants_unstarted_back |= self.buffer.uncommitted >= _MAX_REPEATS // 2

    def ask_for_commit(self) -> int:
        self._commits_asked += 1
        self._asked_at = time.monotonic()
        self.changed.notify_all()
        return self._commits_asked

    def commit_now(self) -> bool:
        """Wait until the broker knows the buffer as it is now. False if that takes too long."""
        ticket = self.ask_for_commit()
        self.changed.wait_for(
            lambda: self._commits_done >= ticket or self.problem or self._is_stopping,
            self._settings.timeout,
        )
        return self._commits_done >= ticket

    def stop(self) -> None:
        self._is_stopping = True
        self.changed.notify_all()

    def _is_behind(self, number: int) -> bool:
        """By the latest fetch. The client reports a partition's end only after an empty one."""
        _, end = self._client.get_watermark_offsets(
            TopicPartition(self._topic, number), cached=True
        )
        return self._partitions[number].position < end

    def _is_unassigned(self) -> bool:
        """Under `group.protocol=consumer`, a member that gets no partition is never told so."""
        settings, waited = self._settings, time.monotonic() - self._joining_since
        has_waited = waited > settings.session_timeout + _ASSIGN_SECONDS
        return has_waited and not settings.is_classic_protocol

    def _run(self) -> None:
        client = self._client
        try:
            client.subscribe([self._topic], self._on_assign, self._on_revoke, self._on_lost)
            while not self._is_stopping:
                self._fetch()
                self._commit_if_due()
                if self.problem:
                    self._probe()
            self._revoke(list(self._partitions))
        except Exception as error:
            self._report(ConsumerLostError(f"the consumer of {self._topic!r} failed: {error}"))
        finally:
            with self.changed:
                self._is_stopping = True
                self._forget(list(self._partitions))
            self._budget.buffers.discard(self.buffer)
            with suppress(KafkaException):
                client.close()
            del self._client, self._committer  # The client and its callbacks form a cycle.

    def _fetch(self) -> None:
        with self.changed:
            if not self._is_paused and not self._has_room() and not self._is_commit_wanted():
                self.changed.wait(_TICK)
            has_room, size = self._has_room(), self.buffer.size
        now = time.monotonic()
        if not has_room and not self._is_paused and now - self._polled_at < _POLL_FULL_EVERY:
            return
        is_draining = not self._is_paused and size < self._size_at_poll
        self._set_paused(not (has_room or is_draining))
        self._polled_at, self._size_at_poll = now, math.inf if has_room else size
        limit = max(self._budget.ready_bytes() // _RECORD_BYTES, _MIN_FETCH) if has_room else 1
        wait = 0.001 if now - self._asked_at < _SHORT_POLLS_FOR else _TICK
        self._accept(fetch(self._client, limit, wait))
        self._unfinished_partitions = set(filter(self._is_behind, self._unfinished_partitions))

    def _has_room(self) -> bool:
        return not self._unlisted and self.buffer.has_room()

    def _is_commit_wanted(self) -> bool:
        return self._commits_asked > self._commits_done

    def _set_paused(self, is_paused: bool) -> None:
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            change = self._client.pause if is_paused else self._client.resume
            change(self._committer.named(self._partitions))

    def _accept(self, messages: Iterable[Message]) -> None:
        with self.changed:
            for message in messages:
                number: int = message.partition()  # type: ignore[assignment]
                if (error := message.error()) is not None:
                    if error.code() == KafkaError._PARTITION_EOF:
                        self._silent_partitions.discard(number)
                        self._unfinished_partitions.discard(number)
                        self.changed.notify_all()
                    elif error.code() != KafkaError._MAX_POLL_EXCEEDED:
                        self._fail(error)
                elif tracker := self._partitions.get(number):
                    body, key = message.value() or b"", message.key()
                    headers = dict(headers_of(message))
                    delivery = delivery_of(body, key, headers)
                    size = len(body) + len(key or b"") + len(delivery.receipt) + RECORD_OVERHEAD
                    if record := tracker.add(message.offset(), delivery, size):  # type: ignore[arg-type]
                        if GROUP_HEADER in headers and self._is_not_ours(headers[GROUP_HEADER]):
                            del tracker.pending[record.offset]
                        else:
                            self._unlisted.append(record)
                            self._unfinished_partitions.add(number)
                            self._silent_partitions.discard(number)

    def _is_not_ours(self, mark: str | bytes | None) -> bool:
        """A worker on a dead-letter topic gets the dead letters of every group."""
        return marked_topic(mark) == self._topic and is_for_another_group(mark, self._group)

    def _commit_if_due(self) -> None:
        is_time = time.monotonic() - self._committer.written_at >= _COMMIT_EVERY
        if not (self._unlisted or self._is_commit_wanted() or is_time):
            return
        with self.changed:
            ticket, covered = self._commits_asked, self.buffer.uncommitted
        is_committed = self._commit(self._partitions, is_last=False) is None
        with self.changed:
            if not is_committed:
                self.changed.wait(_TICK)
                return
            self._committed_at = time.monotonic()
            if covered or self._unlisted or ticket > self._commits_done:
                self.buffer.uncommitted -= covered
                self.buffer.extend(self._unlisted)
                self._unlisted, self._commits_done = [], ticket
                self.changed.notify_all()

    def _commit(self, numbers: Iterable[int], *, is_last: bool) -> KafkaError | None:
        error = self._committer.write(numbers, is_last=is_last)
        if error is not None and error.code() not in REBALANCING:
            self._fail(error, "commit on")
        return error

    def _probe(self) -> None:
        """The client reports when trouble starts, and never when it ends."""
        if isinstance(self.problem, ConsumerLostError):
            return
        try:
            error = self._client.list_topics(self._topic, 1).topics[self._topic].error
        except KafkaException:
            return
        if error is not None:
            self._fail(error)
        with self.changed:
            self.changed.wait_for(lambda: self._is_stopping, _PROBE_EVERY)
            if error is None and not self._unlisted:
                self.problem = None

    def _on_error(self, error: KafkaError) -> None:
        if is_outage(error):
            self._fail(error)

    def _fail(self, error: KafkaError, doing: str = "read") -> None:
        kind = ConsumerLostError if is_fatal(error) else TransportError
        self._report(kind(explain(doing, self._topic, error)))

    def _report(self, problem: TransportError) -> None:
        with self.changed:
            if not isinstance(self.problem, ConsumerLostError):
                self.problem = problem
            self.changed.notify_all()

    def _on_assign(self, _: Consumer, assigned: list[TopicPartition]) -> None:
        self._set_paused(False)
        numbers = [each.partition for each in assigned]
        self._committer.adopt(numbers)
        with self.changed:
            self._silent_partitions.update(numbers)
            self._has_joined = True
            self.changed.notify_all()

    def _on_revoke(self, _: Consumer, revoked: list[TopicPartition]) -> None:
        self._set_paused(False)  # A pause would outlive the revocation.
        self._revoke([each.partition for each in revoked if each.partition in self._partitions])

    def _on_lost(self, _: Consumer, lost: list[TopicPartition]) -> None:
        self._set_paused(False)
        with self.changed:
            self._forget([each.partition for each in lost if each.partition in self._partitions])

    def _revoke(self, numbers: list[int]) -> None:
        """Hand out no more from these partitions, let what is running finish, and commit."""
        deadline = time.monotonic() + self._settings.max_poll_interval / 2
        with self.changed:
            for number in numbers:
                self._partitions[number].is_revoked = True
            self.wants_unstarted_back = self.buffer.is_running_any_revoked()
        while time.monotonic() < deadline:
            with self.changed:
                is_stalled = time.monotonic() - self.renewed_at > self._settings.session_timeout
                if self._is_stopping or is_stalled or not self.buffer.is_running_any_revoked():
                    break
                self.changed.wait(_TICK / 5)
            self._commit_if_due()
        give_up = time.monotonic() + _LAST_COMMIT_SECONDS
        while (error := self._commit(numbers, is_last=True)) is not None:
            if error.code() not in _BETWEEN_GENERATIONS or time.monotonic() > give_up:
                why = "could not commit on leaving %r, so some records may run twice: %s"
                log.warning(why, self._topic, error.str())
                break
            time.sleep(_TICK)
        with self.changed:
            self._forget(numbers)

    def _forget(self, numbers: list[int]) -> None:
        for number in numbers:
            tracker = self._partitions.pop(number)
            tracker.is_revoked = True
            tracker.pending.clear()
            self._silent_partitions.discard(number)
            self._unfinished_partitions.discard(number)
        self._unlisted = [record for record in self._unlisted if not record.tracker.is_revoked]
        if numbers and not self._partitions:
            self._has_joined, self._joining_since = False, time.monotonic()
        self.buffer.drop_revoked()
