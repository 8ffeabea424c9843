"""The brokers and stores that jobs run on."""

from chaos.faults import ON_STORES
from chaos.jobs.run import JobsRun
from chaos.setups import Postgres, RabbitMq, Redis, Sqlite
from tests.servers.redis_cluster import RedisCluster
from tests.servers.redis_node import Node

_DURABLY = "--appendonly", "yes", "--appendfsync", "always"


class _Jobs:
    messages = 3_000
    slots = 1
    run_class = JobsRun
    state = None
    """The store's URL, if it is not the broker."""
    defers_writes = False
    """Whether a crash of the store undoes its latest writes, other than outcomes and batches."""


class SqliteJobs(_Jobs, Sqlite):
    title = "Jobs on the embedded queue"


class PostgresJobs(_Jobs, Postgres):
    title = "Jobs on PostgreSQL"
    defers_writes = True


class RedisJobs(_Jobs, Redis):
    title = "Jobs on Redis"


class ClusterJobs(_Jobs, Redis):
    title = "Jobs on Redis, with a Redis Cluster as the store"
    faults = ON_STORES + Redis.faults

    def prepare(self):
        super().prepare()
        cluster = self.enter_context(RedisCluster(self.directory / "store", options=_DURABLY))
        self.store_nodes, self.state = cluster.nodes, f"{cluster.url}?socket_timeout={self.lease}"


class RabbitMqJobs(_Jobs, RabbitMq):
    title = "Jobs on RabbitMQ, with Redis as the store"
    faults = ON_STORES + RabbitMq.faults

    def prepare(self):
        super().prepare()
        node = self.enter_context(Node(self.directory / "store", *_DURABLY))
        self.store_nodes, self.state = [node], f"{node.url}?socket_timeout={self.lease}"


JOB_SETUPS = {
    "jobs-sqlite": SqliteJobs,
    "jobs-postgres": PostgresJobs,
    "jobs-redis": RedisJobs,
    "jobs-cluster": ClusterJobs,
    "jobs-rabbitmq": RabbitMqJobs,
}
