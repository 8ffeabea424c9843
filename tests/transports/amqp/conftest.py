import pytest

from tests.contract.brokers.amqp import RabbitMq
from tests.contract.conftest import lease, proxy, stage

__all__ = ["lease", "proxy", "stage"]


@pytest.fixture
def broker(server_url):
    return RabbitMq(server_url("rabbitmq"))


@pytest.fixture
def channel(broker):
    with broker.channel() as channel:
        yield channel
