from contextlib import ExitStack

import pytest

from babelqueue.testing.contract.rig import LONG_LEASE
from tests.contract.brokers.amqp import RabbitMq
from tests.contract.conftest import lease, proxy, stage
from tests.contract.stage import Stage
from tests.servers.rabbitmq import RabbitMqServer

__all__ = ["lease", "proxy", "stage"]


@pytest.fixture
def broker(server_url):
    return RabbitMq(server_url("rabbitmq"))


@pytest.fixture
def start_private(tmp_path):
    """Starts a server with settings of its own, and gives it with a stage on the queue `orders`."""

    def start(*settings, advanced=""):
        (tmp_path / "advanced.config").write_text(f"[{{rabbit, [{advanced}]}}].")
        server = running.enter_context(RabbitMqServer(tmp_path, *settings))
        stage = Stage(RabbitMq(server.url), "orders", LONG_LEASE, tmp_path)
        return server, running.enter_context(stage)

    with ExitStack() as running:
        yield start


@pytest.fixture
def channel(broker):
    with broker.channel() as channel:
        yield channel
