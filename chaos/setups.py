"""Each broker, running privately behind a proxy. A refusal of writes keeps earlier dead letters."""

import json
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlencode

import psycopg
import redis

from babelqueue.transports.registry import transport_for
from chaos.faults import ON_PROCESSES, ON_SERVERS
from chaos.run import Run
from tests.contract.brokers import BROKERS
from tests.servers.proxy import Proxy
from tests.servers.redis import RedisServer
from tests.servers.sqs import keep_off_aws
from tests.support import wait_until

LONG_LEASE = 60
"""For a run without faults, so that a busy machine does not make leases expire."""


class Setup(ExitStack):
    """With `shared_url` it uses a server that is already running, and injects no fault into it."""

    title = kind = None
    server = proxy = None
    run_class = Run
    messages = 100_000
    slots = 1
    """How much of the machine it takes, among the setups that run side by side."""
    has_reinjector = False
    faults = ON_SERVERS + ON_PROCESSES
    resends = False
    """Whether a publish whose reply is lost is sent again without the caller's knowledge."""
    copies = False
    """Whether a retry or a release is a copy, written in another step than the original's ack."""
    rebalances = False
    """Whether a fault on one worker makes the others let go of what they could not settle."""
    moves_dead_letters = False
    """Whether a dead letter is written in the same step that removes its original."""
    seconds_at_risk = 0.1
    """How much of a worker's work one fault may repeat."""

    def __init__(self, directory, lease, queue="chaos", shared_url=None):
        super().__init__()
        self.directory, self.lease, self.queue = directory, lease, queue
        self._shared_url = shared_url

    def start(self):
        keep_off_aws()
        if self._shared_url:
            self.faults = ON_PROCESSES
            self.broker = self.kind(self._shared_url)
            self.url = self.url_through(self.broker)
        else:
            self.server = self.make_server(self.directory / "server")
            self.broker = self.kind(self.server.url)
            self.proxy = self.enter_context(self.make_proxy())
            self.enter_context(self.server)
            self.url = self.url_through(self.kind(self.proxy.url))
        self.prepare()

    def make_server(self, directory):
        return self.kind.private_server(directory)

    def make_proxy(self):
        return Proxy(self.broker.address)

    def url_through(self, broker):
        return broker.url(self.lease)

    def prepare(self):
        self.broker.create_queue(self.queue)

    def refusing_dead_letters(self):
        return self.broker.refusing_writes(f"{self.queue}.dlq")

    def restart(self):
        self.server.restart()

    def prepare_soak(self, seconds):
        """Scale the broker's own upkeep to the length of the soak."""

    def stored_kib(self):
        """The size of what our own code has to keep bounded on the server, if there is any."""
        return


class Sqlite(Setup):
    title, kind = "Embedded", BROKERS["sqlite"]
    faults = ("refuse", *ON_PROCESSES)
    moves_dead_letters = True

    def start(self):
        self.broker = self.kind(self.kind.address_in(self.directory))
        self.url = self.url_through(self.broker)


class Postgres(Setup):
    title, kind = "PostgreSQL", BROKERS["postgres"]
    faults = ("end_sessions", *Setup.faults)
    moves_dead_letters = True

    def end_sessions(self):
        self._query(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
            " WHERE backend_type = 'client backend' AND pid != pg_backend_pid()"
        )

    def prepare_soak(self, seconds):
        # Ten rounds of autovacuum in any soak. In one of ten minutes, that is the default.
        self._query(f"ALTER SYSTEM SET autovacuum_naptime = {min(seconds // 10, 60)}")
        self._query("SELECT pg_reload_conf()")

    def stored_kib(self):
        sizes = self._query("SELECT pg_total_relation_size(relid) FROM pg_stat_user_tables")
        return sum(size or 0 for (size,) in sizes) // 1024

    def _query(self, statement):
        with psycopg.connect(self.server.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []


class Redis(Setup):
    title, kind = "Redis, list layout", BROKERS["redis"]
    moves_dead_letters = True

    def make_server(self, directory):
        return RedisServer(directory, "--appendonly", "yes", "--appendfsync", "always")

    def url_through(self, broker):
        return f"{broker.url(self.lease)}&socket_timeout={self.lease}"

    @contextmanager
    def refusing_dead_letters(self):
        key = f"{self.broker.prefix}{self.queue}.dlq"
        with redis.from_url(self.broker.address) as client:
            # Each is one transaction. A rename fails harmlessly while there are no dead letters.
            client.pipeline().rename(key, "aside").set(key, "not a list").execute(False)
            yield
            client.pipeline().delete(key).rename("aside", key).execute(False)


class Laravel(Redis):
    title, kind = "Redis, Laravel layout", BROKERS["laravel"]


class RabbitMq(Setup):
    title, kind = "RabbitMQ", BROKERS["rabbitmq"]
    slots = 2
    resends = copies = True
    seconds_at_risk = 0.2  # What is prefetched runs too, before a silence is noticed.

    def prepare(self):
        # Beforehand, or the broker would drop the oldest dead letters when it gets a limit.
        if self.server:
            self._set_policy({})

    @contextmanager
    def refusing_dead_letters(self):
        self._set_policy({"max-length": 1})
        yield
        self._set_policy({})

    def _set_policy(self, limit):
        policy = json.dumps({"overflow": "reject-publish", **limit})
        self.control("set_policy", "dead", r"\.dlq$", policy)

    def control(self, *arguments):
        return self.server.control(*arguments)


class Kafka(Setup):
    title, kind = "Kafka", BROKERS["kafka"]
    rebalances = True
    seconds_at_risk = 0.3  # An acknowledgement waits for the next commit.
    topics = "partitions=6"

    def make_proxy(self):
        proxy = super().make_proxy()
        self.server.advertised_port = int(proxy.url.rpartition(":")[2])
        return proxy

    def url_through(self, broker):
        groups = {"group_id": self.queue, "reinjector_group_id": f"{self.queue}-reinjector"}
        return f"{broker.address}?{urlencode(broker.options(self.lease) | groups)}&{self.topics}"

    def prepare(self):
        self.broker.create_queue(self.queue, self.topics)


class KafkaTiers(Kafka):
    title = "Kafka, with tiers and the reinjector"
    topics = "partitions=6&retry_tiers_ms=200,500"
    has_reinjector = copies = True


class Sqs(Setup):
    title, kind = "SQS, on ElasticMQ", BROKERS["sqs"]
    messages = 10_000
    slots = 3  # On a busy machine the emulator stalls for longer than a lease.
    faults = tuple(kind for kind in Setup.faults if kind != "crash")
    resends = True

    def prepare(self):
        super().prepare()
        # A cold ElasticMQ can take so long over its first message that the client sends it again.
        with transport_for(self.url) as transport:
            transport.publish(self.queue, "{}")
            transport.admin.purge(self.queue)

    def make_proxy(self):
        return _RefusingProxy(self.broker.address)

    def restart(self):
        """No client reaches the emulator until it has back all that it held, as SQS would."""
        self.proxy.silence()
        self.server.wait_until_stored()
        held = self.server.count_messages()
        self.server.restart()

        def has_the_emulator_restored_them():
            return self.server.count_messages() == held

        wait_until(has_the_emulator_restored_them)
        self.proxy.cut()
        self.proxy.restore()

    @contextmanager
    def refusing_dead_letters(self):
        self.proxy.is_refusing = True
        yield
        self.proxy.is_refusing = False


class _RefusingProxy(Proxy):
    """While refusing, redirects requests for the dead-letter queue to a queue that is missing."""

    is_refusing = False

    def _forward(self, source, target):
        with suppress(OSError):  # The connection may have been cut already.
            is_request = source.getsockname() == self._listener.getsockname()
            super()._forward(source, _RewritingSocket(target, self) if is_request else target)


class _RewritingSocket:
    def __init__(self, server, proxy):
        self._server, self._proxy = server, proxy

    def sendall(self, data):
        self._server.sendall(data.replace(b'-dlq"', b'-not"') if self._proxy.is_refusing else data)

    def __getattr__(self, name):
        return getattr(self._server, name)


SETUPS = {
    "sqlite": Sqlite,
    "postgres": Postgres,
    "redis": Redis,
    "laravel": Laravel,
    "rabbitmq": RabbitMq,
    "kafka": Kafka,
    "kafka-tiers": KafkaTiers,
    "sqs": Sqs,
}
