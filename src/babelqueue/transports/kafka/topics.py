"""Creates topics that keep what is still wanted, and tells a topic from its successor."""

from collections.abc import Mapping

from confluent_kafka import KafkaError, KafkaException, TopicCollection
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from babelqueue.transports.kafka.settings import Config, Settings

TopicConfigs = Mapping[str, Config]
"""By topic."""

NOT_COMPACTED = {"cleanup.policy": "delete"}
"""Compaction would keep only the last message with each key."""
KEPT_FOR_EVER = NOT_COMPACTED | {"retention.ms": "-1", "retention.bytes": "-1"}
_DESCRIBE_SECONDS = 2.0
_WEEK_MS = 7 * 24 * 3_600_000


def tier_configs(settings: Settings, topic: str) -> dict[str, Config]:
    """A parked record stays for a week after it is due, in case no reinjector is running."""
    stamped = KEPT_FOR_EVER | {"message.timestamp.type": "LogAppendTime"}
    return {
        tier: stamped | {"retention.ms": str(delay_ms + _WEEK_MS)}
        for tier, delay_ms in settings.tiers.topics(topic).items()
    }


def create_topics(
    settings: Settings, configs: TopicConfigs, timeout: float, partitions: int | None = None
) -> dict[str, KafkaError]:
    """The errors, by topic. Those that exist already stay as they are."""
    client = settings.client(AdminClient)
    topics = [
        NewTopic(name, partitions or settings.partitions, settings.replicas, config=config)
        for name, config in configs.items()
    ]
    return {
        name: failure.args[0]
        for name, creation in client.create_topics(topics, request_timeout=timeout).items()
        if (failure := creation.exception())
        and failure.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS
    }


class TopicIdentity:
    """Offsets go by a topic's name. Only its id says whether it is still the same topic."""

    def __init__(self, settings: Settings, name: str) -> None:
        self.name = name
        self._client = settings.client(AdminClient)
        self._known_id: str | None = None

    def remember(self) -> None:
        self._known_id = self._current_id()

    def was_replaced(self) -> bool:
        """False too while the broker cannot say."""
        current = self._current_id()
        self._known_id = self._known_id or current
        return current not in (None, self._known_id)

    def _current_id(self) -> str | None:
        self._client.poll(0)  # or its log lines would pile up
        topics = TopicCollection([self.name])
        answers = self._client.describe_topics(topics, request_timeout=_DESCRIBE_SECONDS)
        try:
            return str(answers[self.name].result().topic_id)
        except KafkaException:
            return None
