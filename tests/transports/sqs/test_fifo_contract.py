"""A FIFO queue claims ordered keys, so it passes that feature's contract."""

import pytest

from babelqueue.testing.contract.keys import KeyTests
from babelqueue.transports.registry import transport_for


@pytest.fixture
def fifo():
    return True


class TestKeys(KeyTests):
    @pytest.fixture
    def queue(self, queue):
        return f"{queue}.fifo"

    @pytest.fixture
    def transport(self, broker, queue, lease):
        broker.create_queue(queue)
        return transport_for(broker.url(lease))
