import pytest

from babelqueue.testing.contract.rig import LONG_LEASE
from tests.contract.brokers.amqp import RabbitMq
from tests.contract.stage import Stage
from tests.servers.proxy import Proxy


@pytest.fixture
def broker(server_url):
    return RabbitMq(server_url("rabbitmq"))


@pytest.fixture
def stage(broker, queue, tmp_path):
    with Stage(broker, queue, LONG_LEASE, tmp_path) as stage:
        yield stage


@pytest.fixture
def proxy(broker):
    with Proxy(broker.address) as proxy:
        yield proxy


@pytest.fixture
def channel(broker):
    with broker.channel() as channel:
        yield channel
