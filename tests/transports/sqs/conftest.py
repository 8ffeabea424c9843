import pytest

from babelqueue import BabelQueue
from babelqueue.transports.sqs import SqsTransport
from tests.contract.conftest import lease, stage  # noqa: F401
from tests.support import QUICK_RETRIES
from tests.transports.sqs.tools import SetUpSqs, Spy


@pytest.fixture
def server():
    return "sqs"


@pytest.fixture
def fifo():
    return False


@pytest.fixture
def broker(server_url, server, fifo):
    broker = SetUpSqs(server_url(server))
    broker.extra_options = f"&fifo={int(fifo)}"
    return broker


@pytest.fixture
def spy(broker):
    return Spy(broker.client)


@pytest.fixture
def spied(stage, spy, fifo, lease):  # noqa: F811
    """An app on the stage's queue whose requests go through the spy."""
    transport = SqsTransport(client=spy, fifo=fifo, visibility_timeout=lease)
    return BabelQueue(transport=stage.enter_context(transport), queue=stage.queue, **QUICK_RETRIES)
