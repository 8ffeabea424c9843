import pytest

from babelqueue.testing.contract.rig import LONG_LEASE, require_features
from babelqueue.transports.registry import transport_for
from tests.contract.brokers import BROKERS
from tests.contract.stage import Stage
from tests.servers.proxy import Proxy


@pytest.fixture(params=BROKERS)
def broker_class(request):
    broker_class = BROKERS[request.param]
    if reason := broker_class.exempt.get(request.node.originalname):
        pytest.skip(reason)
    return broker_class


@pytest.fixture
def broker(request, broker_class, server_url, tmp_path):
    server = broker_class.server
    broker = broker_class(server_url(server) if server else broker_class.address_in(tmp_path))
    if hasattr(request.function, "features"):  # Checked here, before a queue is created.
        with transport_for(broker.url(LONG_LEASE)) as transport:
            require_features(request, transport)
    return broker


@pytest.fixture
def lease():
    return LONG_LEASE


@pytest.fixture
def stage(broker, queue, lease, tmp_path):
    with Stage(broker, queue, lease, tmp_path) as stage:
        yield stage


@pytest.fixture
def proxy(broker):
    with Proxy(broker.address) as proxy:
        yield proxy


@pytest.fixture
def proxied_url(broker_class, proxy, lease):
    return broker_class(proxy.url).url(lease)


@pytest.fixture
def private_server(broker_class, tmp_path):
    with broker_class.private_server(tmp_path / "server") as server:
        yield server


@pytest.fixture
def private_stage(broker_class, private_server, queue, lease, tmp_path):
    with Stage(broker_class(private_server.url), queue, lease, tmp_path) as stage:
        yield stage
