"""The exported contract suite, on each of our own transports."""

import pytest

from babelqueue.testing.contract import TransportContract
from babelqueue.transports.registry import transport_for


class TestContract(TransportContract):
    @pytest.fixture
    def quirks(self, broker):
        return broker

    @pytest.fixture
    def transport(self, broker, queue, lease):
        broker.create_queue(queue)
        return transport_for(broker.url_for_one_thread(lease))
