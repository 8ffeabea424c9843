"""The URL and the constructor's arguments, as settings for librdkafka's clients."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar
from urllib.parse import unquote

from confluent_kafka import Consumer, KafkaException, Producer

from babelqueue.core.urls import UrlOptions
from babelqueue.exceptions import ConfigurationError, seconds
from babelqueue.transports.kafka.tiers import Tiers

Client = TypeVar("Client")
Config = dict[str, Any]

log = logging.getLogger("babelqueue.kafka")
# Every client gets all of the user's settings, and would warn about those meant for another.
log.addFilter(lambda record: "and will be ignored by this" not in record.getMessage())

REINJECTOR_GROUP = "babelqueue-retry-reinject"

_NO_GROUP = (
    "reading from Kafka needs a consumer group: add group_id=NAME to the URL, with one name for "
    "each service. To carry on where workers with no group_id stopped, use group_id=babelqueue; "
    "a new name starts again at the earliest record"
)
_OPTIONS = (
    "group_id, reinjector_group_id, retry_tiers_ms, delivery_timeout, partitions, replicas, "
    "max_buffer_mb and librdkafka's dotted settings"
)
_HOST = r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?"
_URL = re.compile(rf"kafka://(?:(?P<login>.*)@)?(?P<hosts>{_HOST}(,{_HOST})*)/?")
_TOPIC = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}")
_RESERVED_SETTINGS = {
    "bootstrap.servers": "name the brokers in the URL",
    "metadata.broker.list": "name the brokers in the URL",
    "group.id": "use group_id",
    "message.timeout.ms": "use delivery_timeout",
    "delivery.timeout.ms": "use delivery_timeout",
    "enable.auto.commit": "only settled records are committed",
    "enable.auto.offset.store": "only settled records are committed",
    "enable.partition.eof": "a worker must know when it has caught up",
    "delivery.report.only.error": "every publish is confirmed",
    "transactional.id": "transactions are not supported",
}
_COMMON = {
    "logger": log,
    "reconnect.backoff.ms": 20,  # Every new client also waits half of this.
    "reconnect.backoff.max.ms": 2_000,
    "socket.timeout.ms": 15_000,
}
_CONSUMER = {
    "auto.offset.reset": "earliest",
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "fetch.queue.backoff.ms": 5,  # Tops up the small prefetch promptly. The default is a second.
    "fetch.wait.max.ms": 100,
    "topic.metadata.refresh.interval.ms": 10_000,
}
_PREFETCH_KILOBYTES = 1024
"""The client's default is 64 MB. A broker sends a whole batch, even if it is larger than this."""
_MIN_PREFETCH_KILOBYTES = 64
_CLASSIC_GROUP = {
    # What other SDKs' workers use. A group refuses members whose strategy it cannot match.
    "partition.assignment.strategy": "range,roundrobin",
    "session.timeout.ms": 10_000,
    "heartbeat.interval.ms": 1_000,
}
_BROKERS_SESSION_MS = 45_000
"""Under `group.protocol=consumer` the brokers set the session, and this is their default."""
_PRODUCER = {
    "enable.idempotence": True,
    "partitioner": "murmur2_random",
    "topic.metadata.propagation.max.ms": 3_000,
}
_OFF = ("false", "f", "0")
_NO_SIZE_LIMIT = 1_000_000_000
_NONE: Config = {}


class Settings:
    """Options in the URL win over arguments."""

    def __init__(
        self,
        url: str,
        group_id: str | None,
        delivery_timeout: float,
        retry_tiers_ms: Iterable[int] | None,
        client_config: Mapping[str, Any],
        reinjector_group_id: str = REINJECTOR_GROUP,
    ) -> None:
        query = UrlOptions(str(url))
        self._connection = _connection(query.base)
        # One URL serves workers and reinjectors, which must never share a group.
        self.group_id = query.take("group_id", str, group_id)
        self.reinjector_group_id = query.take("reinjector_group_id", str, reinjector_group_id)
        if self.group_id is not None:
            _check_group("group_id", self.group_id)
        _check_group("reinjector_group_id", self.reinjector_group_id)
        timeout = query.take("delivery_timeout", float, delivery_timeout)
        self.timeout = seconds("delivery_timeout", timeout)
        if not 0.01 <= self.timeout <= 86_400:
            raise ConfigurationError("delivery_timeout must be from 0.01 to 86400 seconds")
        self.tiers = Tiers(query.take("retry_tiers_ms", _numbers, retry_tiers_ms or ()))
        self.partitions = query.take("partitions", _positive, -1)
        self.replicas = query.take("replicas", _positive, -1)
        self.max_buffer_mb = query.take("max_buffer_mb", _positive, 64)
        dotted = {name: query.remaining.pop(name) for name in list(query.remaining) if "." in name}
        query.refuse_the_rest(_OPTIONS)
        self._given = {**client_config, **dotted}
        self.max_record_bytes = self._number("message.max.bytes", 1_000_000)
        self.is_classic_protocol = str(self._given.get("group.protocol")).lower() != "consumer"
        session_ms = 10_000 if self.is_classic_protocol else _BROKERS_SESSION_MS
        self.session_timeout = self._number("session.timeout.ms", session_ms) / 1000
        self.max_poll_interval = self._number("max.poll.interval.ms", 300_000) / 1000
        self.creates_topics = str(self._given.get("allow.auto.create.topics")).lower() not in _OFF
        self._check_given()

    def client(
        self, kind: Callable[[Config], Client], defaults: Config = _NONE, fixed: Config = _NONE
    ) -> Client:
        """A new client, with the user's settings over `defaults` and under `fixed`."""
        try:
            return kind({**_COMMON, **self._connection, **defaults, **self._given, **fixed})
        except KafkaException as error:
            raise ConfigurationError(f"a Kafka setting is wrong: {error.args[0].str()}") from None

    def require_group(self) -> str:
        """There is no default, since services that shared one would each get part of a topic."""
        if self.group_id is None:
            raise ConfigurationError(_NO_GROUP)
        return self.group_id

    def consumer(self, group_id: str, sharing: int = 1, **callbacks: object) -> Consumer:
        """`sharing` is how many consumers are open, with this one. It divides the prefetch."""
        kilobytes = max(_PREFETCH_KILOBYTES // sharing, _MIN_PREFETCH_KILOBYTES)
        prefetch = {
            "queued.max.messages.kbytes": kilobytes,
            "queued.min.messages": 4 * kilobytes,
            "max.partition.fetch.bytes": 1024 * kilobytes,
        }
        # Under the newer protocol the broker decides these, and the client refuses them.
        group = _CLASSIC_GROUP if self.is_classic_protocol else {}
        return self.client(
            Consumer, _CONSUMER | prefetch | group, {"group.id": group_id, **callbacks}
        )

    def producer(self, fixed: Config) -> Producer:
        # New messages are checked beforehand, and only the broker may refuse a copy for its size.
        limits = {
            "message.max.bytes": _NO_SIZE_LIMIT,
            "message.timeout.ms": round(self.timeout * 1000),
        }
        defaults = _PRODUCER | {"batch.size": self.max_record_bytes}
        return self.client(Producer, defaults, limits | fixed)

    def _check_given(self) -> None:
        for name, why in _RESERVED_SETTINGS.items():
            if name in self._given:
                raise ConfigurationError(f"the Kafka setting {name!r} cannot be changed: {why}")
        if self._given:
            # Only a client knows its settings. This one has no brokers to connect to.
            self.producer({"bootstrap.servers": "", "log_level": 0})

    def _number(self, name: str, default: int) -> int:
        try:
            return int(self._given.get(name, default))
        except ValueError:
            raise ConfigurationError(f"{name} must be a whole number") from None


def check_topic(topic: str) -> str:
    if not isinstance(topic, str) or not _TOPIC.fullmatch(topic):
        raise ConfigurationError(
            f"a Kafka topic's name is 1 to 249 letters, digits, '.', '_' and '-', not {topic!r}"
        )
    return topic


def _check_group(option: str, name: str) -> None:
    if not isinstance(name, str) or not name:
        raise ConfigurationError(f"{option} must be text, and not empty")


def _connection(url: str) -> Config:
    if not (parts := _URL.fullmatch(url)):
        raise ConfigurationError("a Kafka URL is kafka://[user:password@]host:port[,host:port]")
    config = {"bootstrap.servers": parts["hosts"]}
    if parts["login"]:
        user, _, password = parts["login"].partition(":")
        config |= {
            "security.protocol": "SASL_SSL",
            "sasl.mechanism": "PLAIN",
            "sasl.username": unquote(user),
            "sasl.password": unquote(password),
        }
    return config


def _numbers(text: str) -> Iterable[int]:
    return [int(part) for part in text.split(",")] if text else []


def _positive(text: str) -> int:
    if not 0 < int(text) < 2**15:
        raise ValueError("it must be from 1 to 32767")
    return int(text)
