"""Three RabbitMQ nodes: the fewest that keep a majority while one is away."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from tests.servers.base import Server
from tests.servers.rabbitmq import RabbitMqServer


class _Node(RabbitMqServer):
    start_timeout = 120

    def is_ready(self):
        # The port of a starting node can accept a connection before the node serves clients.
        return "started TCP listener" in self.log.read_text()


class _Guest(_Node):
    """A node that uses the port mapper of another, as nodes on one host must."""

    def __init__(self, directory, host):
        super().__init__(directory)
        self._mapper_port = host._mapper_port

    def start(self):
        Server.start(self)


@contextmanager
def rabbitmq_cluster(directory):
    """The running nodes. Any but the first may be stopped and started again."""
    first = _Node(directory / "node-0")
    others = [_Guest(directory / f"node-{number}", first) for number in (1, 2)]
    for node in first, *others:
        cookie = node.directory / ".erlang.cookie"
        cookie.write_text(f"COOKIE{first.port}")
        cookie.chmod(0o400)
    for node in others:
        node.settings = [
            "cluster_formation.peer_discovery_backend = classic_config",
            f"cluster_formation.classic_config.nodes.1 = test{first.port}@localhost",
            f"cluster_formation.classic_config.nodes.2 = test{node.port}@localhost",
        ]

    with ExitStack() as running:
        running.enter_context(first)
        for node in others:
            running.callback(node.stop)
        with ThreadPoolExecutor() as starting:
            list(starting.map(_Guest.start, others))
        yield [first, *others]
