"""Moves parked records back to their work topics when they are due."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition
from msgspec import Struct

from babelqueue.exceptions import ConfigurationError, TransportError, seconds
from babelqueue.transports.kafka.clients import commit_offsets, fetch
from babelqueue.transports.kafka.errors import REBALANCING, explain, is_outage
from babelqueue.transports.kafka.projection import reinjected
from babelqueue.transports.kafka.settings import Settings, check_topic, log
from babelqueue.transports.kafka.writer import Writer

Partition = tuple[str, int]

_BATCH_RECORDS = 2_000
_POLL_SECONDS = 0.1
_RETRY_SECONDS = 1.0


class _Route(Struct):
    """Where the records of one tier go, and after how many seconds."""

    work_topic: str
    delay: float


class _Place(Struct):
    """Where the reinjector stands in one partition. Times are Unix seconds."""

    paused_until: float = math.inf
    uncommitted: int = 0
    """The offset to commit, if records before it have moved since the last commit."""
    is_drained: bool = False
    is_failing: bool = False
    seen_end: int = 0
    seen_at: float = 0.0
    """Every offset before `seen_end` was parked by this time, whatever its timestamp says."""


class RetryReinjector:
    """Serves every tier of `work_topics`. Options in the URL win over arguments.

    A record that is not due stays in Kafka, with its partition paused, so memory is bounded.
    Only `stop` may be called from another thread.
    """

    def __init__(
        self,
        url: str,
        *,
        work_topics: Iterable[str],
        retry_tiers_ms: Iterable[int] | None = None,
        group_id: str = "babelqueue-retry-reinject",
        delivery_timeout: float = 30.0,
        **client_config: Any,
    ) -> None:
        self._settings = Settings(
            url, group_id, delivery_timeout, retry_tiers_ms, client_config, "reinjector_group_id"
        )
        if not self._settings.tiers.delays_ms:
            raise ConfigurationError("there are no retry tiers; add ?retry_tiers_ms= to the URL")
        self._routes = {
            check_topic(tier): _Route(topic, delay_ms / 1000)
            for topic in (() if isinstance(work_topics, str) else work_topics)
            for tier, delay_ms in self._settings.tiers.topics(check_topic(topic)).items()
        }
        if not self._routes:
            raise ConfigurationError("work_topics must be a list of at least one topic")
        self._writer = Writer(self._settings)
        self._client: Consumer | None = None
        self._is_stopping = False
        self._breakdown: KafkaError | None = None
        self._has_joined = False
        self._places: dict[Partition, _Place] = {}

    def run(self, max_idle: float | None = None) -> int:
        """Reinject until `stop`, or until nothing has been parked for `max_idle` seconds.

        Returns how many records moved. Only a run with `max_idle` gives up on a failing broker.
        """
        idle = math.inf if max_idle is None else seconds("max_idle", max_idle)
        topics = dict.fromkeys(route.work_topic for route in self._routes.values())
        log.info("moving due messages on %s", ", ".join(map(repr, topics)))
        total = 0
        busy_at = healthy_at = time.monotonic()
        problem = TransportError(
            f"could not start reading {', '.join(self._routes)}; check the brokers, and create "
            "the topics with `babelqueue setup --url URL --queue NAME`"
        )
        while not self._is_stopping:
            moved = 0
            try:
                moved = self.run_once()
            except TransportError as error:
                log.warning("reinjecting failed; trying again: %s", error)
                problem = error
            total += moved
            now, places = time.monotonic(), self._places.values()
            if self._has_joined and not any(place.is_failing for place in places):
                healthy_at = now
            elif now - healthy_at > max(idle, self._settings.timeout):
                raise problem
            if moved or not self._has_joined or not all(place.is_drained for place in places):
                busy_at = now
            elif now - busy_at >= idle:
                break
        return total

    def run_once(self) -> int:
        """Poll once, briefly, and return how many records moved. The first calls only connect."""
        client = self._client = self._client or self._subscribe()
        try:
            self._resume_due(client)
            return self._move(client, self._poll(client))
        except KafkaException as error:
            # A new client starts from the last commit, so nothing that was polled is skipped.
            self._leave()
            time.sleep(_RETRY_SECONDS)
            raise TransportError(explain("read", ", ".join(self._routes), error.args[0])) from None

    def stop(self) -> None:
        """End `run` after its current batch. Safe in a signal handler."""
        self._is_stopping = True

    def close(self) -> None:
        self._leave()
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _subscribe(self) -> Consumer:
        client = self._settings.consumer(error_cb=self._on_error)
        client.subscribe(list(self._routes), self._on_assign, self._on_revoke, self._on_revoke)
        return client

    def _leave(self) -> None:
        if self._client is not None:
            with suppress(KafkaException):
                self._client.close()
        self._client, self._breakdown, self._has_joined = None, None, False
        self._places.clear()

    def _poll(self, client: Consumer) -> dict[Partition, list[Message]]:
        batches: defaultdict[Any, list[Message]] = defaultdict(list)
        for message in fetch(client, _BATCH_RECORDS, _POLL_SECONDS):
            at: Any = message.topic(), message.partition()
            error, place = message.error(), self._places.get(at)
            if error is not None and error.code() != KafkaError._PARTITION_EOF:
                self._on_error(error)
                log.warning("%s", explain("read", at[0] or "", error))
            elif place:
                place.is_drained = error is not None
                if error is None:
                    batches[at].append(message)
        if self._breakdown is not None:
            raise KafkaException(self._breakdown)
        return batches

    def _move(self, client: Consumer, batches: dict[Partition, list[Message]]) -> int:
        due = {at: self._due(client, at, batch) for at, batch in batches.items()}
        records = [reinjected(m, self._routes[at[0]].work_topic) for at in due for m in due[at]]
        errors = self._writer.write_copies(records)
        first = moved = 0
        for at, batch in due.items():
            count = next((n for n in range(len(batch)) if first + n in errors), len(batch))
            first, moved, place = first + len(batch), moved + count, self._places[at]
            place.is_failing = count < len(batch)
            if count:
                place.uncommitted = _offset(batch[count - 1]) + 1
            if place.is_failing:
                self._hold(client, at, batch[count], time.time() + _RETRY_SECONDS)
        self._commit(client)
        if errors:
            position = min(errors)
            raise TransportError(explain("write to", records[position].topic, errors[position]))
        return moved

    def _due(self, client: Consumer, at: Partition, batch: list[Message]) -> list[Message]:
        """The leading records that are due. The partition is held at the first that is not."""
        place, delay, now = self._places[at], self._routes[at[0]].delay, time.time()
        for count, message in enumerate(batch):
            parked_at = (message.timestamp()[1] + 1) / 1000
            if _offset(message) < place.seen_end:
                parked_at = min(parked_at, place.seen_at) if parked_at > 0 else place.seen_at
            elif not 0 < parked_at <= now:
                # Its clock is wrong, but all that is in the partition now was parked by now.
                end = client.get_watermark_offsets(TopicPartition(*at), cached=True)[1]
                place.seen_end = max(end, _offset(batch[-1]) + 1)
                parked_at = place.seen_at = now
            if parked_at + delay > now:
                self._hold(client, at, message, parked_at + delay)
                return batch[:count]
        return batch

    def _hold(self, client: Consumer, at: Partition, message: Message, until: float) -> None:
        position = TopicPartition(*at, _offset(message))
        client.pause([position])
        client.seek(position)
        self._places[at].paused_until, self._places[at].is_drained = until, False

    def _resume_due(self, client: Consumer) -> None:
        for at, place in self._places.items():
            if place.paused_until <= time.time():
                client.resume([TopicPartition(*at)])
                place.paused_until = math.inf

    def _commit(self, client: Consumer) -> None:
        places = {at: place for at, place in self._places.items() if place.uncommitted}
        offsets = [TopicPartition(*at, place.uncommitted) for at, place in places.items()]
        if (error := commit_offsets(client, offsets)) is None:
            for place in places.values():
                place.uncommitted = 0
        elif error.code() not in REBALANCING:
            raise KafkaException(error)

    def _on_error(self, error: KafkaError) -> None:
        if is_outage(error):
            self._breakdown = error

    def _on_assign(self, _: Consumer, assigned: list[TopicPartition]) -> None:
        self._has_joined = True
        self._places |= {(each.topic, each.partition): _Place() for each in assigned}

    def _on_revoke(self, client: Consumer, revoked: list[TopicPartition]) -> None:
        client.resume(revoked)  # A pause would outlive the revocation.
        for each in revoked:
            self._places.pop((each.topic, each.partition), None)


def _offset(message: Message) -> int:
    return message.offset() or 0
