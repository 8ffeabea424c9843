from urllib.parse import urlsplit

import pytest

from babelqueue.exceptions import ConfigurationError, PublishError
from babelqueue.pika_transport import PikaTransport
from babelqueue.testing.contract.rig import LONG_LEASE, envelope
from babelqueue.transports.amqp.hosts import Hosts
from tests.contract.brokers.amqp import RabbitMq
from tests.contract.stage import Stage
from tests.servers.base import LOOPBACK, free_port
from tests.servers.proxy import Proxy
from tests.support import wait_until


def url_of(*ports):
    return f"amqp://guest:guest@{','.join(f'{LOOPBACK}:{port}' for port in ports)}/"


@pytest.mark.parametrize(
    ("address", "hosts"),
    [
        ("one", [("one", 5672)]),
        ("one,two:5673", [("one", 5672), ("two", 5673)]),
        ("[::1]:1, two", [("::1", 1), ("two", 5672)]),
    ],
)
def test_every_host_gets_the_login_the_vhost_and_the_options(address, hosts):
    parameters = Hosts(f"amqp://user:a,b@{address}/c,d?heartbeat=7")._parameters
    assert [(each.host, each.port) for each in parameters] == hosts
    for each in parameters:
        assert (each.credentials.password, each.virtual_host, each.heartbeat) == ("a,b", "c,d", 7)


@pytest.mark.parametrize("address", ["one,", ",two", "one,two:port"])
def test_a_wrong_list_of_hosts_is_refused_without_the_password(address):
    with pytest.raises(ConfigurationError, match="RabbitMQ URL") as raised:
        PikaTransport(f"amqp://user:s3cr3t@{address}/")
    assert "s3cr3t" not in str(raised.value)


def test_workers_and_publishers_move_on_when_their_host_goes_away(broker, queue, tmp_path):
    with Proxy(broker.address) as first:
        url = url_of(urlsplit(first.url).port, free_port(), urlsplit(broker.address).port)
        with Stage(RabbitMq(url), queue, LONG_LEASE, tmp_path) as stage:
            handled = set()
            stage.work(lambda data: handled.add(data["n"]))
            stage.publish("before")
            wait_until(lambda: "before" in handled)
            assert first.connections()
            first.__exit__()
            stage.publish("after")
            wait_until(lambda: "after" in handled)


def test_the_error_says_why_each_host_failed(broker):
    url = url_of(free_port(), urlsplit(broker.address).port).replace(":guest", ":wrong")
    with (
        PikaTransport(url) as transport,
        pytest.raises(PublishError, match=r"Host 1: .*refused.* Host 2: .*ACCESS_REFUSED"),
    ):
        transport.publish("orders", envelope())
