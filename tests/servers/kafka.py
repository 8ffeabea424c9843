"""A real Apache Kafka: one KRaft node, tuned to start and rebalance quickly."""

import ctypes
import os
import subprocess
from contextlib import closing, contextmanager

from confluent_kafka import KafkaException, Producer, cimpl

from tests.servers.base import LOOPBACK, Server, free_port
from tests.servers.maven import classpath

ARTIFACT = "org.apache.kafka:kafka_2.13:4.1.1"
LOGGER = "org.slf4j:slf4j-simple:1.7.36"
"""Without it, a broker that fails says nothing."""
_CLUSTER_ID = "YmFiZWxxdWV1ZS10ZXN0cw"
_JVM = [
    "-Xmx512m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",
]
_PROPERTIES = """
node.id=1
process.roles=broker,controller
listeners=PLAINTEXT://{host}:{port},CONTROLLER://{host}:{controller}
advertised.listeners=PLAINTEXT://{host}:{advertised}
controller.listener.names=CONTROLLER
controller.quorum.voters=1@{host}:{controller}
controller.quorum.election.timeout.ms=100
broker.heartbeat.interval.ms=250
log.dirs=data
log.cleaner.enable=false
log.index.size.max.bytes=65536
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=1000
group.coordinator.append.linger.ms=0
"""


class KafkaServer(Server):
    """Keeps its topics across a restart. Clients are sent to `advertised_port`."""

    start_timeout = 90
    more_properties = ""
    """These win over the usual ones."""

    def __init__(self, directory):
        super().__init__(directory)
        self.advertised_port = self.port
        self.controller_port = free_port()

    @property
    def url(self):
        return f"kafka://{LOOPBACK}:{self.port}"

    def command(self):
        jars = os.pathsep.join([classpath(ARTIFACT), classpath(LOGGER)])
        java = ["java", *_JVM, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", jars]
        properties = self.directory / "server.properties"
        ports = {"controller": self.controller_port, "advertised": self.advertised_port}
        text = _PROPERTIES.format(host=LOOPBACK, port=self.port, **ports)
        properties.write_text(text + self.more_properties)
        if not (self.directory / "data").exists():
            tool = ["kafka.tools.StorageTool", "format", "-t", _CLUSTER_ID, "-c", properties]
            subprocess.run([*java, *tool], cwd=self.directory, check=True, capture_output=True)
        return [*java, "kafka.Kafka", properties]

    def is_ready(self):
        client = Producer({"bootstrap.servers": f"{LOOPBACK}:{self.port}", "log_level": 0})
        try:
            return bool(client.list_topics(timeout=0.5).brokers)
        except KafkaException:
            return False


class SecondBroker(KafkaServer):
    """Joins the cluster of `first`, and takes its settings."""

    def __init__(self, directory, first):
        super().__init__(directory)
        self.controller_port = first.controller_port
        self.more_properties = (
            f"{first.more_properties}\nnode.id=2\nprocess.roles=broker\n"
            f"listeners=PLAINTEXT://{LOOPBACK}:{self.port}\n"
        )


class MockCluster:
    """librdkafka's own cluster, on loopback. It needs no Java, and has no admin API."""

    PRODUCE, FETCH, LIST_OFFSETS, OFFSET_COMMIT, OFFSET_FETCH = 0, 1, 2, 8, 9

    def __init__(self):
        # The Python client does not expose the calls that make requests fail.
        self._c = c = ctypes.CDLL(cimpl.__file__)
        c.rd_kafka_conf_new.restype = c.rd_kafka_new.restype = _Handle
        c.rd_kafka_mock_cluster_new.restype = _Handle
        c.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
        config, no_error_text = c.rd_kafka_conf_new(), (None, ctypes.c_size_t(0))
        c.rd_kafka_conf_set(config, b"log_level", b"0", *no_error_text)
        self._host = c.rd_kafka_new(0, config, *no_error_text)
        self._cluster = c.rd_kafka_mock_cluster_new(self._host, 1)
        self.url = f"kafka://{c.rd_kafka_mock_cluster_bootstraps(self._cluster).decode()}"

    def fail(self, request, *codes):
        """Answer the next requests of one kind with these errors."""
        count, errors = ctypes.c_size_t(len(codes)), (ctypes.c_int * len(codes))(*codes)
        self._c.rd_kafka_mock_push_request_errors_array(self._cluster, request, count, errors)

    def recover(self, request):
        self._c.rd_kafka_mock_clear_request_errors(self._cluster, request)

    def close(self):
        self._c.rd_kafka_mock_cluster_destroy(self._cluster)
        self._c.rd_kafka_destroy(self._host)


class _Handle(ctypes.c_void_p):
    """ctypes would turn a plain `c_void_p` into an int, and pass it back as 32 bits."""


@contextmanager
def mock_cluster():
    """The URL of a `MockCluster`."""
    with closing(MockCluster()) as cluster:
        yield cluster.url


SERVER = KafkaServer
