"""The brokers. Each takes the name of a new queue, and is a context manager that gives a URL."""

import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from unittest.mock import patch

import psycopg

from babelqueue.transports.registry import transport_for
from benchmarks.drivers.sdks import WARM_UP
from benchmarks.peers import CACHE
from tests.servers.base import Server
from tests.servers.kafka import KafkaServer, mock_cluster
from tests.servers.postgres import PostgresServer
from tests.servers.proxy import Proxy
from tests.servers.rabbitmq import RabbitMqServer
from tests.servers.redis import RedisServer
from tests.servers.sqs import ElasticMq, keep_off_aws

ONE_WAY_SECONDS = 0.0005
SQS_ONE_WAY_SECONDS = 0.005

_shared_servers = ExitStack()


@contextmanager
def memory(queue: str) -> Iterator[str]:
    yield "memory://"


@contextmanager
def sqlite(queue: str) -> Iterator[str]:
    with _scratch() as folder:
        yield f"sqlite:///{folder / 'queue'}"


@contextmanager
def postgres(queue: str) -> Iterator[str]:
    """A new database, and beside it an empty one to compare with."""
    url, names = _shared(_DurablePostgres), (queue, f"{queue}-empty")
    with psycopg.connect(url, autocommit=True) as admin:
        for name in names:
            admin.execute(f'CREATE DATABASE "{name}"')
        admin.execute("CHECKPOINT")  # Or an earlier run's writes would be flushed during this one.
        try:
            yield f"{url.rpartition('/')[0]}/{queue}"
        finally:
            for name in names:
                admin.execute(f'DROP DATABASE "{name}" WITH (FORCE)')


@contextmanager
def redis(queue: str) -> Iterator[str]:
    with _scratch() as folder, RedisServer(folder) as server:
        yield server.url


@contextmanager
def laravel(queue: str) -> Iterator[str]:
    with redis(queue) as url:
        yield f"{url}?laravel=1"


@contextmanager
def distant_redis(queue: str) -> Iterator[str]:
    with redis(queue) as url, _SlowProxy(url, ONE_WAY_SECONDS) as proxy:
        yield proxy.url


@contextmanager
def rabbitmq(queue: str) -> Iterator[str]:
    yield _shared(_TwoCoreRabbitMq)


@contextmanager
def kafka(queue: str) -> Iterator[str]:
    url = _shared(KafkaServer)
    _set_up(f"{url}?retry_tiers_ms=1", queue)
    yield url


@contextmanager
def kafka_mock(queue: str) -> Iterator[str]:
    with mock_cluster() as url:
        yield url


@contextmanager
def sqs(queue: str) -> Iterator[str]:
    keep_off_aws()
    url = _shared(ElasticMq)
    _set_up(url, queue)
    yield url


@contextmanager
def distant_sqs(queue: str) -> Iterator[str]:
    with sqs(queue) as url:
        region, _, endpoint = url.partition("?endpoint=")
        with _SlowProxy(endpoint, SQS_ONE_WAY_SECONDS) as proxy:
            yield f"{region}?endpoint={proxy.url}"


def stop_shared_servers() -> None:
    _shared.cache_clear()
    _shared_servers.close()


@cache
def _shared(kind: type[Server]) -> str:
    """The URL of a server that is too slow to start for each measurement."""
    return _shared_servers.enter_context(kind(_shared_servers.enter_context(_scratch()))).url


def _set_up(url: str, queue: str) -> None:
    with transport_for(url) as transport:
        for name in queue, WARM_UP:
            transport.admin.setup(name, transport.dead_letter_queue(name))


@contextmanager
def _scratch() -> Iterator[Path]:
    # Not the system's temporary folder, which may be in memory, where a sync costs nothing.
    CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=CACHE) as folder:
        yield Path(folder)


class _TwoCoreRabbitMq(RabbitMqServer):
    schedulers = 2


class _DurablePostgres(PostgresServer):
    """Syncs every commit, which the tests' server does not."""

    def command(self) -> list[str]:
        return [*super().command(), "-c", "fsync=on"]

    def __enter__(self) -> PostgresServer:
        # Unlike /tmp it is never in memory, and unlike our cache the server's user can enter it.
        with patch.object(tempfile, "tempdir", "/var/tmp"):
            return super().__enter__()


class _SlowProxy(Proxy):
    """Adds a fixed latency in each direction, without limiting throughput."""

    def __init__(self, server_url: str, one_way_seconds: float) -> None:
        self._one_way_seconds = one_way_seconds
        super().__init__(server_url)

    def _forward(self, source: socket.socket, target: socket.socket) -> None:
        wire: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
        threading.Thread(target=self._deliver, args=(wire, target), daemon=True).start()
        with suppress(OSError):
            while data := source.recv(2**20):
                wire.put((time.monotonic() + self._one_way_seconds, data))
        wire.put((0, b""))

    def _deliver(self, wire: SimpleQueue[tuple[float, bytes]], target: socket.socket) -> None:
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for due, data in iter(wire.get, (0, b"")):
                time.sleep(max(0, due - time.monotonic()))
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
