"""Each cluster, with a proxy in front of each node. Clients are given all three addresses."""

import json
from collections import Counter
from urllib.parse import urlsplit

from confluent_kafka import TopicCollection
from confluent_kafka.admin import NewTopic

from chaos.clusters.run import ClusterRun
from chaos.faults import ON_PROCESSES
from chaos.setups import Kafka, RabbitMq
from tests.contract.brokers.amqp import QUORUM
from tests.servers.base import LOOPBACK
from tests.servers.kafka_cluster import kafka_nodes, running_together
from tests.servers.proxy import Proxy
from tests.servers.rabbitmq_cluster import rabbitmq_cluster
from tests.support import wait_until


class _Proxies(list):
    """A network fault strikes the connections to every node."""

    def cut(self):
        for proxy in self:
            proxy.cut()

    def silence(self):
        for proxy in self:
            proxy.silence()

    def restore(self):
        for proxy in self:
            proxy.restore()


class _Cluster:
    run_class = ClusterRun
    messages = 30_000
    slots = 1  # Much of its time goes in waiting for nodes.
    faults = ("crash_node", "cut", "crash_node", "silence", "cut", "refuse", *ON_PROCESSES)
    roles = ()
    """The methods that choose a node to kill, which take turns."""
    _dead = None

    def start(self):
        self.nodes = self.start_nodes(self.directory / "server")
        self.broker = self.kind(_joined(self.nodes))
        self.url = self.url_through(self.kind(_joined(self.proxy)))
        self.prepare()

    def kill(self, node):
        self._dead = node
        node.kill()

    def revive(self):
        self._dead.start()
        self._dead = None

    def _put_behind_proxies(self, nodes):
        self.proxy = _Proxies(self.enter_context(Proxy(node.url)) for node in nodes)


class RabbitMqCluster(_Cluster, RabbitMq):
    """Only the work queue is declared for us. What else must be replicated is our code's job."""

    title = "RabbitMQ, three nodes"
    roles = "leader", "most_connected", "leader_of_retries", "leader_of_dead_letters"

    def start_nodes(self, directory):
        nodes = self.enter_context(rabbitmq_cluster(directory))
        self._put_behind_proxies(nodes)
        return nodes

    def prepare(self):
        self.control("await_online_nodes", str(len(self.nodes)))
        self.kind(self.nodes[0].url).replace_queue(self.queue, QUORUM)
        self._set_policy({})

    def control(self, *arguments):
        return next(node for node in self.nodes if node is not self._dead).control(*arguments)

    def leader(self):
        return self._leader_of(self.queue)

    def leader_of_retries(self):
        return self._leader_of("babelqueue.delay.v2.200ms")

    def leader_of_dead_letters(self):
        return self._leader_of(f"{self.queue}.dlq")

    def most_connected(self):
        counts = [proxy.connections() for proxy in self.proxy]
        return self.nodes[counts.index(max(counts))]

    def _leader_of(self, queue):
        """For a queue that is not declared yet, the node on which it most likely will be."""
        listed = json.loads(self.control("list_queues", "name", "pid", "--formatter", "json"))
        pid = next((each["pid"] for each in listed if each["name"] == queue), "")
        return next((node for node in self.nodes if node.name in pid), self.most_connected())


class KafkaCluster(_Cluster, Kafka):
    """Only the work topic is created for us. Replicating the others is our code's job."""

    title = "Kafka, three nodes"
    roles = "leader", "coordinator"

    def start_nodes(self, directory):
        nodes = kafka_nodes(directory)
        self._put_behind_proxies(nodes)
        for node, proxy in zip(nodes, self.proxy, strict=True):
            node.advertised_port = urlsplit(proxy.url).port
        return self.enter_context(running_together(nodes))

    def prepare(self):
        admin = self.broker.admin()
        wait_until(lambda: len(admin.list_topics().brokers) == len(self.nodes))
        admin.create_topics([NewTopic(self.queue, 6, len(self.nodes))])[self.queue].result()
        wait_until(lambda: self.queue in admin.list_topics().topics)
        self.broker.create_queue(self.queue)

    def leader(self):
        """Of the most partitions."""
        admin = self.broker.admin()
        topic = admin.describe_topics(TopicCollection([self.queue]))[self.queue].result()
        leaders = Counter(partition.leader.id for partition in topic.partitions)
        return self.nodes[leaders.most_common(1)[0][0]]

    def coordinator(self):
        """Of the workers' group. Every worker is connected to it."""
        admin = self.broker.admin()
        group = admin.describe_consumer_groups([self.queue])[self.queue].result()
        return self.nodes[group.coordinator.id]


def _joined(servers):
    """One URL that names them all."""
    hosts = ",".join(f"{LOOPBACK}:{urlsplit(each.url).port}" for each in servers)
    first = urlsplit(servers[0].url)
    login, at, _ = first.netloc.rpartition("@")
    return first._replace(netloc=login + at + hosts).geturl()


CLUSTER_SETUPS = {"rabbitmq-cluster": RabbitMqCluster, "kafka-cluster": KafkaCluster}
