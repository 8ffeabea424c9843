"""Three Kafka nodes, each a broker and a controller, which go on while any one is away."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from tests.servers.base import LOOPBACK, free_port
from tests.servers.kafka import KafkaServer

# `default.replication.factor` stays at 1, so a topic is replicated only if its creator asks.
_PROPERTIES = """
node.id={id}
listeners=PLAINTEXT://{clients},REPLICAS://{replicas},CONTROLLER://{controller}
advertised.listeners=PLAINTEXT://{advertised},REPLICAS://{replicas}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,REPLICAS:PLAINTEXT,CONTROLLER:PLAINTEXT
inter.broker.listener.name=REPLICAS
controller.quorum.voters={voters}
controller.quorum.election.timeout.ms=1000
broker.heartbeat.interval.ms=1000
min.insync.replicas=2
offsets.topic.replication.factor=3
transaction.state.log.replication.factor=3
transaction.state.log.min.isr=2
leader.imbalance.check.interval.seconds=10
"""


class _Node(KafkaServer):
    """Replicas use a listener of their own, so that a proxy for clients is not between nodes."""

    def __init__(self, directory, cluster):
        super().__init__(directory)
        self._cluster = cluster
        self._replica_port = free_port()

    @property
    def more_properties(self):
        nodes = enumerate(self._cluster)
        return _PROPERTIES.format(
            id=self._cluster.index(self),
            voters=",".join(f"{at}@{LOOPBACK}:{node.controller_port}" for at, node in nodes),
            clients=f"{LOOPBACK}:{self.port}",
            advertised=f"{LOOPBACK}:{self.advertised_port}",
            replicas=f"{LOOPBACK}:{self._replica_port}",
            controller=f"{LOOPBACK}:{self.controller_port}",
        )


def kafka_nodes(directory):
    """They are not started yet. A node's id is its position."""
    nodes = []
    nodes += [_Node(directory / f"node-{number}", nodes) for number in range(3)]
    return nodes


@contextmanager
def running_together(nodes):
    """None is ready until a majority has started."""
    with ExitStack() as running:
        for node in nodes:
            running.callback(node.stop)
        with ThreadPoolExecutor() as starting:
            list(starting.map(KafkaServer.start, nodes))
        yield nodes
