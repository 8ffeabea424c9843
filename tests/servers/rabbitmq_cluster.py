"""Three RabbitMQ nodes: the fewest that keep a majority while one is away."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from tests.servers.base import Server
from tests.servers.rabbitmq import RabbitMqServer


class _Node(RabbitMqServer):
    """Nodes on one host must share a port mapper, so it neither starts nor stops one."""

    start_timeout = 120
    start, stop = Server.start, Server.stop


@contextmanager
def rabbitmq_cluster(directory):
    """The running nodes. Any may be stopped and started again."""
    first, *others = nodes = [_Node(directory / f"node-{number}") for number in range(3)]
    for node in nodes:
        cookie = node.directory / ".erlang.cookie"
        cookie.write_text(f"COOKIE{first.port}")
        cookie.chmod(0o400)
    for node in others:
        node.mapper_port = first.mapper_port
        node.settings = [
            "cluster_formation.peer_discovery_backend = classic_config",
            f"cluster_formation.classic_config.nodes.1 = {first.name}",
            f"cluster_formation.classic_config.nodes.2 = {node.name}",
        ]

    with ExitStack() as running:
        first.start_mapper()
        running.callback(first.stop_mapper)
        running.enter_context(first)
        for node in others:
            running.callback(node.stop)
        with ThreadPoolExecutor() as starting:
            list(starting.map(_Node.start, others))
        yield nodes
