"""The client's errors, in words that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager

from confluent_kafka import KafkaError, KafkaException

from babelqueue.exceptions import TransportError

MISSING_TOPIC = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC)
NO_LEADER = (KafkaError.NOT_LEADER_FOR_PARTITION, KafkaError.LEADER_NOT_AVAILABLE)
NO_COORDINATOR = (
    KafkaError.NOT_COORDINATOR,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
)
FORBIDDEN = (KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.GROUP_AUTHORIZATION_FAILED)
_OUTAGES = (KafkaError._ALL_BROKERS_DOWN, KafkaError._AUTHENTICATION, KafkaError._SSL)
REBALANCING = (
    KafkaError.REBALANCE_IN_PROGRESS,
    KafkaError.ILLEGAL_GENERATION,
    KafkaError.UNKNOWN_MEMBER_ID,
    KafkaError.STALE_MEMBER_EPOCH,
    KafkaError._ASSIGNMENT_LOST,
)

_REMEDIES = {
    **dict.fromkeys(MISSING_TOPIC, "create it with `babelqueue setup --url URL --queue NAME`"),
    KafkaError.MSG_SIZE_TOO_LARGE: "raise the topic's max.message.bytes",
    KafkaError._AUTHENTICATION: "check the user, the password and sasl.mechanism",
    KafkaError._SSL: "check ssl.ca.location and security.protocol",
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "grant this user access to the topic",
    KafkaError.GROUP_AUTHORIZATION_FAILED: "grant this user Read on the group",
    KafkaError.INCONSISTENT_GROUP_PROTOCOL: (
        "the group's other members assign partitions in another way. Beside Node's kafkajs, add "
        "group.protocol=consumer to the URL (Kafka 4.0 or newer); beside other clients, add the "
        "partition.assignment.strategy that they use, which is `range` for most"
    ),
}


def is_fatal(error: KafkaError) -> bool:
    """Whether the client that reported this is of no further use."""
    return error.fatal() or error.code() == KafkaError._FATAL


def is_outage(error: KafkaError) -> bool:
    """Whether the client is out of service, unlike after losing one connection."""
    return is_fatal(error) or error.code() in _OUTAGES


def explain(doing: str, topic: str, error: KafkaError) -> str:
    remedy = _REMEDIES.get(error.code(), "check the brokers and the URL")
    return f"could not {doing} the Kafka topic {topic!r}: {error.str()}; {remedy}"


@contextmanager
def working_on(doing: str, topic: str) -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        raise TransportError(explain(doing, topic, error.args[0])) from None
