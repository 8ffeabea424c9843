"""Counting, scanning, purging and creating topics. Each call has a client of its own."""

import time

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient

from babelqueue.exceptions import TransportError
from babelqueue.transports.admin import Admin, Counts, Resource, Scan
from babelqueue.transports.kafka.errors import FORBIDDEN, explain, working_on
from babelqueue.transports.kafka.reader import Reader
from babelqueue.transports.kafka.scan import KafkaScan
from babelqueue.transports.kafka.settings import Settings, check_topic
from babelqueue.transports.kafka.topics import (
    KEPT_FOR_EVER,
    NOT_COMPACTED,
    TopicPlan,
    create_topics,
    tier_plans,
    wait_until_known,
)

_OVERDUE_AFTER_MS = 5_000
"""A running reinjector moves a record well within this long of its time."""


class KafkaAdmin(Admin):
    scan_holds_messages = False

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def count(self, queue: str) -> Counts:
        """`ready` is what the group has not settled, including what is running or in backoff."""
        # Tiers are counted before the topic, so a record that moves meanwhile is not missed.
        delayed, overdue = self._count_parked(queue)
        with KafkaScan(self._settings, queue, "count") as scan:
            return Counts(scan.size(), delayed, None, overdue=overdue)

    def scan(self, queue: str, wait: float = 1.0) -> Scan:
        return KafkaScan(self._settings, queue)

    def purge(self, queue: str) -> int:
        """For this group alone, which must have no workers. Other groups still get the records."""
        with KafkaScan(self._settings, queue, "purge") as scan:
            size = scan.size()
            scan.skip_all()
            return size

    def setup(self, queue: str, dead_letter_queue: str, *, dry_run: bool = False) -> list[Resource]:
        settings = self._settings
        plans = {
            check_topic(queue): TopicPlan(queue, NOT_COMPACTED),
            dead_letter_queue: TopicPlan(queue, KEPT_FOR_EVER),
            **tier_plans(settings, queue),
        }
        with working_on("create", queue):
            listed = settings.client(AdminClient).list_topics(timeout=settings.timeout).topics
        missing = {check_topic(name): plans[name] for name in plans if name not in listed}
        existing = plans.keys() - missing.keys()
        if missing and not dry_run:
            for name, error in create_topics(settings, missing, settings.timeout).items():
                if error.code() != KafkaError.TOPIC_ALREADY_EXISTS:
                    raise TransportError(explain("create", name, error))
                existing.add(name)
            wait_until_known(settings, missing)
        return [Resource("topic", name, name in existing) for name in plans]

    def _count_parked(self, queue: str) -> tuple[int | None, int]:
        """What the reinjector has yet to move, and how much of that is overdue."""
        settings = self._settings
        tiers = settings.tiers.topics(check_topic(queue))
        if not tiers:
            return None, 0
        delayed = overdue = 0
        with (
            Reader(settings, settings.reinjector_group_id) as reader,
            working_on("count", ", ".join(tiers)),
        ):
            for tier, delay_ms in tiers.items():
                parked_before = time.time() * 1000 - delay_ms - _OVERDUE_AFTER_MS
                try:
                    timestamps, unread = reader.sample(tier, reader.unconsumed(tier))
                except KafkaException as failure:
                    if failure.args[0].code() in FORBIDDEN:
                        return None, 0
                    raise
                delayed += len(timestamps) + sum(map(len, unread.values()))
                overdue += sum(timestamp < parked_before for timestamp in timestamps)
        return delayed, overdue
