import traceback

import pytest
import redis

from babelqueue.exceptions import ConfigurationError, PublishError
from babelqueue.redis_transport import RedisTransport
from tests.servers.base import LOOPBACK, free_port
from tests.servers.redis import RedisServer
from tests.servers.redis_node import make_tls
from tests.transports.redis.tools import drain, job, send

SECRET = "hunter2"


@pytest.mark.parametrize(
    "query",
    [
        *("larvel=1", "laravel=maybe", "prefix=app:", "retry_after=0", "retry_after=1.5"),
        *("socket_timout=1", "socket_timeout=soon", "socket_timeout=", "protocol=9"),
        *("retry_on_timeout=1", "max_connections=5", "ssl_ca_certs=ca.pem"),
    ],
)
def test_a_wrong_url_option_is_refused_by_name(redis_url, query):
    with pytest.raises(ConfigurationError, match=query.partition("=")[0]):
        RedisTransport(f"{redis_url}?{query}")


@pytest.mark.parametrize(
    ("name", "value"),
    [("retry_after", -1), ("retry_after", "90"), ("migration_batch_size", 0), ("client", "x")],
)
def test_a_wrong_argument_is_refused_by_name(redis_url, name, value):
    with pytest.raises(ConfigurationError, match=name):
        RedisTransport(redis_url, **{name: value})


@pytest.mark.parametrize("password", [f"{SECRET}/x", f"1?{SECRET}", f"1#{SECRET}", f"1/{SECRET}"])
def test_an_unescaped_password_is_refused_without_being_shown(password):
    with pytest.raises(ConfigurationError, match=r"percent-encoded|%3F") as raised:
        RedisTransport(f"redis://user:{password}@{LOOPBACK}/0")
    assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "url",
    [
        *(f"redis+cluster://u:{SECRET}@{LOOPBACK}{end}" for end in ("/1", ",", ":port")),
        *(f"redis+sentinel://u:{SECRET}@{LOOPBACK}{end}" for end in ("", "/", "/main/x")),
        *(f"redis+{kind}://u:1/{SECRET}@{LOOPBACK}" for kind in ("cluster", "sentinel")),
    ],
)
def test_a_malformed_cluster_or_sentinel_url_gets_an_example(url):
    with pytest.raises(ConfigurationError, match="host1:") as raised:
        RedisTransport(url)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("query", ["db=1", "sentinel_password=x", "prefix={}&laravel=1"])
def test_an_option_that_a_cluster_cannot_honour_is_refused(query):
    with pytest.raises(ConfigurationError, match=query.partition("=")[0]):
        RedisTransport(f"redis+cluster://{LOOPBACK}?{query}")


def test_a_refused_password_is_not_shown(connect, private, queue):
    with pytest.raises(PublishError, match="credentials") as raised:
        send(connect(private.url.replace("//", f"//user:{SECRET}@")), queue, job())
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_a_payload_that_the_server_repeats_is_not_shown(connect, tmp_path, queue):
    with (
        RedisServer(tmp_path, "--rename-command", "RPUSH", "") as server,
        pytest.raises(PublishError, match="unknown command") as raised,
    ):
        send(connect(server.url), queue, SECRET.encode())
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_a_client_that_decodes_still_gives_exact_bytes(connect, private, laravel, queue):
    with redis.Redis(LOOPBACK, private.port, db=2, decode_responses=True) as client:
        transport = connect("redis://", client=client, laravel_compat=laravel)
        send(transport, queue, b"\xff\xfe", job())
        assert client.dbsize() > 0
        assert drain(transport.open(queue)) == [b"\xff\xfe", job()]


def test_tls_works_with_a_private_ca_and_not_without(connect, tmp_path, queue):
    (ca, own), port = make_tls(tmp_path), free_port()
    tls = ["--tls-port", port, "--tls-cert-file", own, "--tls-key-file", own]
    with RedisServer(tmp_path, *tls, "--tls-auth-clients", "no"):
        url = f"rediss://{LOOPBACK}:{port}/0"
        with pytest.raises(PublishError, match="CERTIFICATE_VERIFY_FAILED"):
            send(connect(url), queue, job())
        transport = connect(f"{url}?ssl_ca_certs={ca}")
        consumer = transport.open(queue)
        assert consumer.reserve(1, 0.05) == []
        send(transport, queue, job())
        assert drain(consumer) == [job()]
