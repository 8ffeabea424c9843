"""A member of the consumer group: the one thread that fetches, commits and rebalances.

It runs beside the worker, so that no handler is too slow for the group, and so that it can keep a
revoked partition until the worker has settled what it holds from there.
"""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from babelqueue.core.forks import keep_after_fork
from babelqueue.exceptions import ConsumerLostError, TransportError
from babelqueue.transports.kafka.backlog import Backlog
from babelqueue.transports.kafka.clients import fetch
from babelqueue.transports.kafka.commits import Commits
from babelqueue.transports.kafka.errors import REBALANCING, explain, is_fatal, is_outage
from babelqueue.transports.kafka.progress import Entry
from babelqueue.transports.kafka.projection import (
    GROUP_HEADER,
    delivery_of,
    headers_of,
    is_for_another_group,
    marked_topic,
)
from babelqueue.transports.kafka.settings import Settings, log
from babelqueue.transports.kafka.topics import TopicIds

_FETCH_RECORDS = 2_500
_TICK = 0.05
_COMMIT_EVERY = 0.1
_COMMIT_LATE_AFTER = 0.2
_MAX_REPEATS = 1_000
_PROBE_EVERY = 0.2
_ALERT_FOR = 0.2
"""Nothing can interrupt a poll, so for this long after a request for a commit, polls are short."""
_PAUSE_AFTER = 0.5
"""Pausing throws the client's prefetch away, so a full backlog first gets time to drain."""
_ASSIGN_SECONDS = 10.0
"""Two heartbeats of `group.protocol=consumer`, in which a dead member's partitions reach us."""


class Member:
    """Other threads use the public attributes and methods, while they hold `changed`."""

    def __init__(self, settings: Settings, topic: str) -> None:
        self.changed = threading.Condition()
        self.backlog = Backlog()
        self.problem: TransportError | None = None
        self.renewed_at = 0.0
        """A rebalance waits for held records only while their holder keeps renewing them."""
        self._settings = settings
        self._topic = topic
        self._group = settings.require_group()
        self._client = settings.consumer(self._group, error_cb=self._on_error)
        self._commits = Commits(self._client, topic, TopicIds(settings), self.changed)
        self._partitions = self._commits.owned
        self._unheard: set[int] = set()
        """Partitions that have given us neither a record nor their end."""
        self._arrivals: list[Entry] = []
        """They join the backlog only once a commit lists them, so that a death is counted."""
        self._has_joined = self._is_paused = self._is_stopping = False
        self._joining_since = time.monotonic()
        self._commits_asked = self._commits_done = 0
        self._asked_at = self._committed_at = self._polled_at = 0.0
        self.thread = threading.Thread(target=self._run, name=f"kafka-{topic}", daemon=True)
        keep_after_fork(self)
        self.thread.start()

    def is_starting(self) -> bool:
        """Whether an empty backlog says nothing yet about the topic."""
        is_fetching = bool(self._unheard) and not self._is_paused
        return not (self._has_joined or self._is_spare()) or is_fetching or bool(self._arrivals)

    def allowance(self, limit: int) -> int:
        """How many of `limit` may go out now. All that no commit covers repeats if we are lost."""
        held, uncommitted = len(self.backlog.held), self.backlog.uncommitted
        if uncommitted and time.monotonic() - self._committed_at > _COMMIT_LATE_AFTER:
            return 0
        return min(limit, max(max(limit, _MAX_REPEATS - held) - uncommitted, 0))

    def ask_for_commit(self) -> int:
        self._commits_asked += 1
        self._asked_at = time.monotonic()
        self.changed.notify_all()
        return self._commits_asked

    def commit_now(self) -> bool:
        """Wait until the broker knows the backlog as it is now. False if that takes too long."""
        ticket = self.ask_for_commit()
        self.changed.wait_for(
            lambda: self._commits_done >= ticket or self.problem or self._is_stopping,
            self._settings.timeout,
        )
        return self._commits_done >= ticket

    def stop(self) -> None:
        self._is_stopping = True
        self.changed.notify_all()

    def _is_spare(self) -> bool:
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
            self._hand_over(list(self._partitions))
        except Exception as error:
            self._report(ConsumerLostError(f"the consumer of {self._topic!r} failed: {error}"))
        finally:
            with self.changed:
                self._is_stopping = True
                self._forget(list(self._partitions))
            with suppress(KafkaException):
                client.close()
            del self._client, self._commits  # Its callbacks would keep the client alive.

    def _fetch(self) -> None:
        with self.changed:
            if not self._is_paused and not self._has_room() and not self._is_commit_wanted():
                self.changed.wait(_TICK)
            has_room = self._has_room()
        now = time.monotonic()
        if not has_room and not self._is_paused and now - self._polled_at < _PAUSE_AFTER:
            return
        self._set_paused(not has_room)
        self._polled_at = now
        wait = 0.001 if now - self._asked_at < _ALERT_FOR else _TICK
        self._accept(fetch(self._client, _FETCH_RECORDS, wait))

    def _has_room(self) -> bool:
        return not self._arrivals and self.backlog.has_room()

    def _is_commit_wanted(self) -> bool:
        return self._commits_asked > self._commits_done

    def _set_paused(self, is_paused: bool) -> None:
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            change = self._client.pause if is_paused else self._client.resume
            change(self._commits.named(self._partitions))

    def _accept(self, messages: Iterable[Message]) -> None:
        with self.changed:
            for message in messages:
                number: int = message.partition()  # type: ignore[assignment]
                if (error := message.error()) is not None:
                    if error.code() == KafkaError._PARTITION_EOF:
                        self._unheard.discard(number)
                        self.changed.notify_all()
                    elif error.code() != KafkaError._MAX_POLL_EXCEEDED:
                        self._fail(error)
                elif progress := self._partitions.get(number):
                    body, key = message.value() or b"", message.key()
                    headers = dict(headers_of(message))
                    delivery = delivery_of(body, key, headers)
                    size = len(body) + len(key or b"") + len(delivery.receipt)
                    if entry := progress.add(message.offset(), delivery, size):  # type: ignore[arg-type]
                        if GROUP_HEADER in headers and self._is_not_ours(headers[GROUP_HEADER]):
                            del progress.entries[entry.offset]
                        else:
                            self._arrivals.append(entry)
                            self._unheard.discard(number)

    def _is_not_ours(self, mark: str | bytes | None) -> bool:
        """A worker on a dead-letter topic gets the dead letters of every group."""
        return marked_topic(mark) == self._topic and is_for_another_group(mark, self._group)

    def _commit_if_due(self) -> None:
        is_time = time.monotonic() - self._commits.written_at >= _COMMIT_EVERY
        if not (self._arrivals or self._is_commit_wanted() or is_time):
            return
        with self.changed:
            ticket, covered = self._commits_asked, self.backlog.uncommitted
        is_committed = self._commit(self._partitions, is_last=False)
        with self.changed:
            if not is_committed:
                self.changed.wait(_TICK)
                return
            self._committed_at = time.monotonic()
            if covered or self._arrivals or ticket > self._commits_done:
                self.backlog.uncommitted -= covered
                self.backlog.extend(self._arrivals)
                self._arrivals, self._commits_done = [], ticket
                self.changed.notify_all()

    def _commit(self, numbers: Iterable[int], *, is_last: bool) -> bool:
        error = self._commits.write(numbers, is_last=is_last)
        if error is not None and error.code() not in REBALANCING:
            self._fail(error, "commit on")
        return error is None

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
            if error is None and not self._arrivals:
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
        self._commits.adopt(numbers)
        with self.changed:
            self._unheard.update(numbers)
            self._has_joined = True
            self.changed.notify_all()

    def _on_revoke(self, _: Consumer, revoked: list[TopicPartition]) -> None:
        self._set_paused(False)  # A pause would outlive the revocation.
        self._hand_over([each.partition for each in revoked if each.partition in self._partitions])

    def _on_lost(self, _: Consumer, lost: list[TopicPartition]) -> None:
        self._set_paused(False)
        with self.changed:
            self._forget([each.partition for each in lost if each.partition in self._partitions])

    def _hand_over(self, numbers: list[int]) -> None:
        """Hand out no more from these partitions, let what is running finish, and commit."""
        deadline = time.monotonic() + self._settings.max_poll_interval / 2
        with self.changed:
            for number in numbers:
                self._partitions[number].is_leaving = True
        while time.monotonic() < deadline:
            with self.changed:
                is_stalled = time.monotonic() - self.renewed_at > self._settings.session_timeout
                if self._is_stopping or is_stalled or not self.backlog.is_running_any_leaving():
                    break
                self.changed.wait(_TICK / 5)
            self._commit_if_due()
        if not self._commit(numbers, is_last=True):
            log.warning("could not commit on leaving %r; some records may run twice", self._topic)
        with self.changed:
            self._forget(numbers)

    def _forget(self, numbers: list[int]) -> None:
        for number in numbers:
            progress = self._partitions.pop(number)
            progress.is_leaving = True
            progress.entries.clear()
            self._unheard.discard(number)
        self._arrivals = [entry for entry in self._arrivals if not entry.progress.is_leaving]
        if numbers and not self._partitions:
            self._has_joined, self._joining_since = False, time.monotonic()
        self.backlog.drop_leaving()
