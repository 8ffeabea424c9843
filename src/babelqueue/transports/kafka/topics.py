"""Creates topics with the right retention, and notices when one is deleted and created again."""

import time
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, TopicCollection
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from babelqueue.transports.kafka.settings import Config, Settings

NOT_COMPACTED = {"cleanup.policy": "delete"}
"""Compaction would keep only the last message with each key."""
KEPT_FOR_EVER = NOT_COMPACTED | {"retention.ms": "-1", "retention.bytes": "-1"}
_DESCRIBE_SECONDS = 2.0
_LOOK_AGAIN_SECONDS = 0.02
_WEEK_MS = 7 * 24 * 3_600_000


class TopicPlan(NamedTuple):
    """How to create a topic."""

    serves: str
    """The topic whose messages it holds, and whose number of replicas it takes."""
    config: Config


TopicPlans = Mapping[str, TopicPlan]
"""By topic."""


def tier_plans(settings: Settings, topic: str) -> dict[str, TopicPlan]:
    """A parked record stays for a week after it is due, in case no reinjector is running."""
    stamped = KEPT_FOR_EVER | {"message.timestamp.type": "LogAppendTime"}
    return {
        tier: TopicPlan(topic, stamped | {"retention.ms": str(delay_ms + _WEEK_MS)})
        for tier, delay_ms in settings.tiers.topics(topic).items()
    }


def create_topics(
    settings: Settings, plans: TopicPlans, timeout: float, partitions: int | None = None
) -> dict[str, KafkaError]:
    """The errors, by topic. One that exists stays as it is, and has `TOPIC_ALREADY_EXISTS`."""
    client = settings.client(AdminClient)
    served = describe(client, {plan.serves for plan in plans.values()}, timeout)
    replicas = {
        name: max(len(partition.replicas) for partition in topic.partitions)
        for name, topic in served.items()
        if settings.replicas < 0
    }
    count = partitions or settings.partitions
    topics = [
        NewTopic(name, count, replicas.get(plan.serves, settings.replicas), config=plan.config)
        for name, plan in plans.items()
    ]
    return {
        name: failure.args[0]
        for name, creation in client.create_topics(topics, request_timeout=timeout).items()
        if (failure := creation.exception())
    }


def wait_until_known(settings: Settings, names: Collection[str]) -> None:
    """The controller confirms a creation before the brokers have heard of the topic."""
    client, give_up = settings.client(AdminClient), time.monotonic() + settings.timeout
    while len(describe(client, names, settings.timeout)) < len(names):
        if time.monotonic() > give_up:
            return
        time.sleep(_LOOK_AGAIN_SECONDS)


def describe(client: AdminClient, names: Collection[str], timeout: float) -> dict[str, Any]:
    """Those that the broker can describe. Unlike `list_topics`, this creates none of them."""
    answers = client.describe_topics(TopicCollection(list(names)), request_timeout=timeout)
    return {name: answer.result() for name, answer in answers.items() if not answer.exception()}


class TopicIds:
    """Offsets go by a topic's name. Only its id says whether it is still the same topic."""

    def __init__(self, settings: Settings) -> None:
        self._client = settings.client(AdminClient)
        self._known: dict[str, str] = {}

    def remember(self, names: Collection[str]) -> None:
        for name in names:
            self._known.pop(name, None)
        self.replaced(names)

    def replaced(self, names: Collection[str]) -> set[str]:
        """The topics whose id has changed. One that the broker cannot describe is left out."""
        self._client.poll(0)  # Without a poll, the client's log lines pile up.
        found = describe(self._client, names, _DESCRIBE_SECONDS) if names else {}
        ids = {name: str(topic.topic_id) for name, topic in found.items()}
        return {name for name in ids if self._known.setdefault(name, ids[name]) != ids[name]}
