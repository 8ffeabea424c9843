"""Reads parked records as they fall due, and commits those that were moved."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition
from msgspec import Struct

from babelqueue.core.forks import keep_after_fork
from babelqueue.exceptions import ConsumerLostError
from babelqueue.transports.kafka.clients import (
    CHECK_COMMITS_EVERY,
    commit_offsets,
    fetch,
    read_commits,
    require_commits,
)
from babelqueue.transports.kafka.errors import REBALANCING, explain, is_outage
from babelqueue.transports.kafka.settings import Settings, log
from babelqueue.transports.kafka.topics import TopicIds

RETRY_SECONDS = 1.0
_BATCH_RECORDS = 2_000
_POLL_SECONDS = 0.1
_IDENTIFY_SHARE = 0.1
"""Of the time, at most this much goes on checking that topics have not been created again."""


class Partition(NamedTuple):
    topic: str
    number: int


class _PartitionState(Struct):
    """Where the reader stands in one partition. Times are Unix seconds."""

    has_commit: bool
    paused_until: float = math.inf
    uncommitted: int = 0
    """The offset to commit, if records have moved since the last commit."""
    is_drained: bool = False
    is_failing: bool = False
    seen_end: int = 0
    seen_at: float = 0.0
    """Every offset before `seen_end` was parked by this time, whatever its timestamp says."""


class TierReader:
    """A record that is not due stays in Kafka, with its partition paused, so memory is bounded.

    After any error, close it. A new one starts from the last commit, and so skips nothing.
    """

    def __init__(self, settings: Settings, delays: Mapping[str, float]) -> None:
        """`delays` has the seconds of each tier topic."""
        self._delays = delays
        self._states: dict[Partition, _PartitionState] = {}
        self._has_joined = False
        self._outage: KafkaError | None = None
        self._checked_at = self._identify_at = 0.0
        self._ids = TopicIds(settings)
        self._client = settings.consumer(settings.reinjector_group_id, error_cb=self._on_error)
        self._client.subscribe(list(delays), self._on_assign, self._on_revoke, self._on_revoke)
        keep_after_fork(self)

    def is_healthy(self) -> bool:
        return self._has_joined and not any(each.is_failing for each in self._states.values())

    def is_drained(self) -> bool:
        return self._has_joined and all(each.is_drained for each in self._states.values())

    def due(self) -> dict[Partition, list[Message]]:
        """Poll once, briefly. Call `advance` for each batch, and then `commit`."""
        self._resume_due()
        batches = self._poll()
        if batches or time.monotonic() - self._checked_at > CHECK_COMMITS_EVERY:
            committed = [TopicPartition(*at) for at, p in self._states.items() if p.has_commit]
            require_commits(self._client, committed)
            self._checked_at = time.monotonic()
        if (began := time.monotonic()) > self._identify_at:
            replaced = self._rewind_replaced(self._states)
            self._identify_later(began)
            if replaced:
                raise ConsumerLostError(
                    f"the topic {min(replaced)!r} was deleted and created again"
                )
        return {at: self._leading_due(at, batch) for at, batch in batches.items()}

    def advance(self, at: Partition, batch: list[Message], moved: int) -> None:
        """The first `moved` records are safe in their work topic. The rest will come again."""
        state = self._states[at]
        state.is_failing = moved < len(batch)
        if moved:
            state.uncommitted = _offset(batch[moved - 1]) + 1
        if state.is_failing:
            self._hold(at, batch[moved], time.time() + RETRY_SECONDS)

    def commit(self) -> None:
        states = {at: state for at, state in self._states.items() if state.uncommitted}
        offsets = [TopicPartition(*at, state.uncommitted) for at, state in states.items()]
        if (error := commit_offsets(self._client, offsets)) is None:
            for state in states.values():
                state.uncommitted, state.has_commit = 0, True
        elif error.code() not in REBALANCING:
            raise KafkaException(error)

    def close(self) -> None:
        with suppress(KafkaException):
            self._rewind_replaced(self._states)
        self._states.clear()
        with suppress(KafkaException):
            self._client.close()

    def _rewind_replaced(self, partitions: Collection[Partition]) -> set[str]:
        """If a topic was created again, undo our commits, which would skip its first records."""
        replaced = self._ids.replaced({at.topic for at in partitions})
        starts = [TopicPartition(*at, 0) for at in partitions if at.topic in replaced]
        if (error := commit_offsets(self._client, starts)) is not None:
            raise KafkaException(error)
        return replaced

    def _identify_later(self, began: float) -> None:
        """A broker that cannot describe topics lets each look-up time out, so ask it less often."""
        now = time.monotonic()
        self._identify_at = now + max(CHECK_COMMITS_EVERY, (now - began) / _IDENTIFY_SHARE)

    def _poll(self) -> dict[Partition, list[Message]]:
        batches: defaultdict[Any, list[Message]] = defaultdict(list)
        for message in fetch(self._client, _BATCH_RECORDS, _POLL_SECONDS):
            at: Any = message.topic(), message.partition()
            error, state = message.error(), self._states.get(at)
            if error is not None and error.code() != KafkaError._PARTITION_EOF:
                self._on_error(error)
                log.warning("%s", explain("read", message.topic() or "", error))
            elif state:
                state.is_drained = error is not None
                if error is None:
                    batches[at].append(message)
        if self._outage is not None:
            raise KafkaException(self._outage)
        return {Partition(*at): batch for at, batch in batches.items()}

    def _leading_due(self, at: Partition, batch: list[Message]) -> list[Message]:
        """The partition is held at the first record that is not due."""
        state, delay, now = self._states[at], self._delays[at.topic], time.time()
        for count, message in enumerate(batch):
            parked_at = (message.timestamp()[1] + 1) / 1000
            if _offset(message) < state.seen_end:
                parked_at = min(parked_at, state.seen_at) if parked_at > 0 else state.seen_at
            elif not 0 < parked_at <= now:
                # The timestamp is missing or in the future, so count the delay from now.
                end = self._client.get_watermark_offsets(TopicPartition(*at), cached=True)[1]
                state.seen_end = max(end, _offset(batch[-1]) + 1)
                parked_at = state.seen_at = now
            if parked_at + delay > now:
                self._hold(at, message, parked_at + delay)
                return batch[:count]
        return batch

    def _hold(self, at: Partition, message: Message, until: float) -> None:
        position = TopicPartition(*at, _offset(message))
        self._client.pause([position])
        self._client.seek(position)
        self._states[at].paused_until, self._states[at].is_drained = until, False

    def _resume_due(self) -> None:
        for at, state in self._states.items():
            if state.paused_until <= time.time():
                self._client.resume([TopicPartition(*at)])
                state.paused_until = math.inf

    def _on_error(self, error: KafkaError) -> None:
        if is_outage(error):
            self._outage = error

    def _on_assign(self, client: Consumer, assigned: list[TopicPartition]) -> None:
        began = time.monotonic()
        self._ids.remember({each.topic for each in assigned} - {at.topic for at in self._states})
        self._identify_later(began)
        asked = [TopicPartition(each.topic, each.partition) for each in assigned]
        for commit in read_commits(client, asked):
            self._states[Partition(commit.topic, commit.partition)] = _PartitionState(
                commit.offset >= 0
            )
        self._has_joined = True

    def _on_revoke(self, client: Consumer, revoked: list[TopicPartition]) -> None:
        client.resume(revoked)  # A pause would outlive the revocation.
        leaving = self._states.keys() & {Partition(each.topic, each.partition) for each in revoked}
        with suppress(KafkaException):  # A member that was expelled cannot commit.
            self._rewind_replaced(leaving)
        for at in leaving:
            del self._states[at]


def _offset(message: Message) -> int:
    return message.offset() or 0
