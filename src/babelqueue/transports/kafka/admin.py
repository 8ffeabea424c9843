"""Counting, scanning, purging and creating topics. Each call has a client of its own."""

from confluent_kafka.admin import AdminClient

from babelqueue.exceptions import TransportError
from babelqueue.transports.admin import Admin, Counts, Resource, Scan
from babelqueue.transports.kafka.errors import explain, working_on
from babelqueue.transports.kafka.scan import KafkaScan
from babelqueue.transports.kafka.settings import Settings, check_topic
from babelqueue.transports.kafka.topics import (
    KEPT_FOR_EVER,
    NOT_COMPACTED,
    create_topics,
    tier_configs,
)


class KafkaAdmin(Admin):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def count(self, queue: str) -> Counts:
        """`ready` is the group's lag, which includes whatever workers hold."""
        with KafkaScan(self._settings, queue, "count") as scan:
            return Counts(scan.size(), None, None)

    def scan(self, queue: str, wait: float = 1.0) -> Scan:
        return KafkaScan(self._settings, queue)

    def purge(self, queue: str) -> int:
        """For this group alone, which must have no workers. Other groups still get the records."""
        with KafkaScan(self._settings, queue, "purge") as scan:
            scan.skip_all()
            return scan.size()

    def setup(self, queue: str, dead_letter_queue: str, *, dry_run: bool = False) -> list[Resource]:
        settings = self._settings
        configs = {check_topic(queue): NOT_COMPACTED, dead_letter_queue: KEPT_FOR_EVER}
        configs |= tier_configs(settings, queue)
        with working_on("create", queue):
            existing = settings.client(AdminClient).list_topics(timeout=settings.timeout).topics
        missing = {check_topic(name): configs[name] for name in configs if name not in existing}
        if missing and not dry_run:
            for name, error in create_topics(settings, missing, settings.timeout).items():
                raise TransportError(explain("create", name, error))
        return [Resource("topic", name, name in existing) for name in configs]
