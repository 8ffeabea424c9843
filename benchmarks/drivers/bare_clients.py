"""Each broker's own client, which writes a payload as JSON and waits until the broker has it.

Each sends the headers that the wire format requires on its broker, with fixed values.
"""

import json
from abc import abstractmethod
from collections.abc import Iterable
from urllib.parse import parse_qs, urlsplit

from benchmarks.drivers.base import ENVELOPE_OVERHEAD, URN, Data, Driver, Handler

_encode = json.JSONEncoder(separators=(",", ":")).encode
_ID = "0b1e6f2c-52a4-4d0e-9c3b-7a1f5e8d2c46"
_HEADERS = {
    "bq-job": URN,
    "bq-trace-id": _ID,
    "bq-message-id": _ID,
    "bq-schema-version": "1",
    "bq-source-lang": "python",
}
_KAFKA_HEADERS = _HEADERS | {"bq-attempts": "0"}
_SQS_ATTRIBUTES = {
    name: {"DataType": "Number" if value.isdigit() else "String", "StringValue": value}
    for name, value in (_HEADERS | {"bq-created-at": "1800000000000"}).items()
}


class BareClient(Driver):
    padding = ENVELOPE_OVERHEAD

    @abstractmethod
    def send(self, body: str) -> None: ...

    @abstractmethod
    def depth(self, queue: str) -> int: ...

    def publish_each(self, payloads: Iterable[Data]) -> None:
        for data in payloads:
            self.send(_encode(data))

    def consume(self, count: int, handler: Handler, concurrency: int = 1) -> None:
        raise NotImplementedError


class Redis(BareClient):
    def connect(self) -> None:
        import redis

        # On a single connection, redis-py skips its pool.
        url = self.url.partition("?")[0]
        self.client = redis.Redis.from_url(url, single_connection_client=True)

    def send(self, body: str) -> None:
        self.client.rpush(self.queue, body)

    def depth(self, queue: str) -> int:
        return self.client.llen(queue)


class Laravel(Redis):
    """With the token that wakes a Laravel worker."""

    def connect(self) -> None:
        super().connect()
        self.push = self.client.script_load(
            "redis.call('rpush', KEYS[1], ARGV[1]) redis.call('rpush', KEYS[2], 1)"
        )

    def send(self, body: str) -> None:
        self.client.evalsha(self.push, 2, self.queue, f"{self.queue}:notify", body)


class Sqlite(BareClient):
    """Into a table with no index but its key, syncing every commit as our default does."""

    def connect(self) -> None:
        import sqlite3

        self.client = sqlite3.connect(self.url.removeprefix("sqlite:///"), isolation_level=None)
        self.client.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
            "CREATE TABLE messages (id INTEGER PRIMARY KEY, body TEXT)"
        )

    def send(self, body: str) -> None:
        self.client.execute("INSERT INTO messages (body) VALUES (?)", (body,))

    def depth(self, queue: str) -> int:
        return self.client.execute("SELECT count(*) FROM messages").fetchone()[0]


class Postgres(Sqlite):
    def connect(self) -> None:
        import psycopg

        self.client = psycopg.connect(self.url, autocommit=True, prepare_threshold=0)
        self.client.execute("CREATE TABLE messages (id bigserial PRIMARY KEY, body text)")

    def send(self, body: str) -> None:
        self.client.execute("INSERT INTO messages (body) VALUES (%s)", (body,))


class RabbitMq(BareClient):
    def connect(self) -> None:
        import pika

        self.channel = pika.BlockingConnection(pika.URLParameters(self.url)).channel()
        self.channel.queue_declare(self.queue, durable=True)
        self.channel.confirm_delivery()
        self.properties = pika.BasicProperties(
            content_type="application/json",
            content_encoding="utf-8",
            headers={"x-schema-version": 1, "x-attempts": 0, "x-source-lang": "python"},
            delivery_mode=pika.DeliveryMode.Persistent,
            correlation_id=_ID,
            message_id=_ID,
            type=URN,
            app_id="babelqueue",
        )

    def send(self, body: str) -> None:
        self.channel.basic_publish("", self.queue, body, self.properties, mandatory=True)

    def depth(self, queue: str) -> int:
        return self.channel.queue_declare(queue, passive=True).method.message_count


class Kafka(BareClient):
    def connect(self) -> None:
        from confluent_kafka import Producer

        servers = {"bootstrap.servers": self.url.removeprefix("kafka://"), "log_level": 0}
        self.client = Producer(servers | {"enable.idempotence": True, "linger.ms": 0})
        self.delivered = 0

    def send(self, body: str) -> None:
        self.client.produce(self.queue, body, headers=_KAFKA_HEADERS, on_delivery=self._on_delivery)
        self.client.flush()

    def depth(self, queue: str) -> int:
        return self.delivered

    def _on_delivery(self, error: object, _message: object) -> None:
        self.delivered += error is None


class Sqs(BareClient):
    def connect(self) -> None:
        import boto3

        parts = urlsplit(self.url)
        (endpoint,) = parse_qs(parts.query)["endpoint"]
        self.client = boto3.client("sqs", parts.hostname, endpoint_url=endpoint)
        self.queue_url = self.client.get_queue_url(QueueName=self.queue)["QueueUrl"]

    def send(self, body: str) -> None:
        self.client.send_message(
            QueueUrl=self.queue_url, MessageBody=body, MessageAttributes=_SQS_ATTRIBUTES
        )

    def depth(self, queue: str) -> int:
        name = "ApproximateNumberOfMessages"
        answer = self.client.get_queue_attributes(QueueUrl=self.queue_url, AttributeNames=[name])
        return int(answer["Attributes"][name])
