import tempfile
import traceback

import pytest
import redis

from babelqueue import BabelQueue
from babelqueue.exceptions import ConfigurationError, PublishError
from babelqueue.redis_transport import RedisTransport
from tests.servers.base import LOOPBACK, free_port
from tests.servers.redis import RedisServer
from tests.servers.redis_node import Node, make_tls
from tests.transports.redis.tools import assert_store_works, drain, job, send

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


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """Its certificate is for 127.0.0.1, and not for localhost."""
    directory = tmp_path_factory.mktemp("tls")
    with Node(directory, tls=make_tls(directory)) as node:
        node.ca = directory / "ca.pem"
        yield node


@pytest.mark.parametrize("scheme", ["rediss", "valkeys"])
@pytest.mark.parametrize("spelling", ["CERT_REQUIRED", "required", "CERT_OPTIONAL"])
def test_a_required_certificate_is_checked(connect, secure, queue, scheme, spelling):
    url = f"{scheme}://{LOOPBACK}:{secure.port}/0?ssl_cert_reqs={spelling}"
    with pytest.raises(PublishError, match="CERTIFICATE_VERIFY_FAILED"):
        send(connect(url), queue, job())
    send(connect(f"{url}&ssl_ca_certs={secure.ca}"), queue, job())
    assert secure.client.llen(queue) == 1


@pytest.mark.parametrize("scheme", ["rediss", "rediss+cluster", "valkeys+sentinel"])
def test_the_hosts_name_is_checked(connect, secure, queue, scheme):
    path = "/main" if "sentinel" in scheme else ""
    url = f"{scheme}://localhost:{secure.port}{path}?ssl_ca_certs={secure.ca}"
    with pytest.raises(PublishError, match="Hostname mismatch"):
        send(connect(url), queue, job())


@pytest.mark.parametrize(
    "query",
    ["ssl_cert_reqs=CERT_NONE", "ssl_cert_reqs=none", "ssl_check_hostname=0&ssl_ca_certs={}"],
)
def test_a_check_can_be_turned_off(connect, secure, queue, query):
    send(connect(f"rediss://localhost:{secure.port}?{query.format(secure.ca)}"), queue, job())
    assert secure.client.llen(queue) == 1


def test_a_misspelt_certificate_requirement_is_refused():
    with pytest.raises(ConfigurationError, match="ssl_cert_reqs"):
        RedisTransport(f"rediss://{LOOPBACK}?ssl_cert_reqs=CERT_REQUIERD")


def test_valkey_is_another_name_for_redis(redis_url, server, queue):
    url = redis_url.replace("redis:", "valkey:")
    with BabelQueue(url, queue=queue) as app:
        app.publish("urn:x", {})
    assert server.llen(queue) == 1
    assert_store_works(url, queue)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    # A socket's path may have about 100 bytes, which pytest's own folders can pass.
    with tempfile.TemporaryDirectory() as short:
        path = f"{short}/redis.sock"
        with Node(tmp_path_factory.mktemp("unix"), "--unixsocket", path, password=SECRET) as node:
            node.path = path
            yield node


@pytest.mark.parametrize(
    "form",
    [
        "unix://:{secret}@{path}?db=2",
        "unix://default@{path}?db=2&password={secret}",
        "redis+socket://:{secret}@{path}?virtual_host=2",
        "valkey+socket://:{secret}@{path}?virtual_host=/2&socket_timeout=9",
    ],
)
def test_a_unix_socket_works_as_redis_py_and_celery_spell_it(local, queue, form):
    url = form.format(secret=SECRET, path=local.path)
    with (
        BabelQueue(url, queue=queue) as app,
        redis.Redis(LOOPBACK, local.port, 2, SECRET) as server,
    ):
        assert app.transport.pop(queue, 0.05) is None
        message_id = app.publish("urn:x", {})
        assert server.llen(queue) == 1
        assert message_id in app.transport.pop(queue, 5).body
        assert SECRET not in app.broker
    assert_store_works(url, queue)


@pytest.mark.parametrize("url", ["unix://", "unix://run/redis.sock", "redis+socket://redis.sock"])
def test_a_socket_needs_its_whole_path(url):
    with pytest.raises(ConfigurationError, match=r"@/path/redis\.sock"):
        RedisTransport(url)
