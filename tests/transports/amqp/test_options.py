import subprocess
from urllib.parse import urlencode

import pytest

from babelqueue.exceptions import ConfigurationError, PublishError
from babelqueue.pika_transport import PikaTransport
from babelqueue.transports.amqp.options import parameters_of
from tests.servers.base import LOOPBACK, free_port
from tests.servers.rabbitmq import RabbitMqServer
from tests.support import wait_until


@pytest.mark.parametrize(
    ("url", "named"),
    [
        ("amqp://u:s3cr3t@localhost/?heartbeats=5", "heartbeats"),
        ("amqp://u:s3cr3t@localhost/?heartbeat=often", "heartbeat"),
        ("amqp://u:s3cr3t@localhost/?socket_timeout=0", "socket_timeout"),
        ("amqp://u:s3cr3t/x@localhost/", "percent-encode"),
        ("amqp://u:x?s3cr3t@localhost/", "%3F"),
        ("redis://u:s3cr3t@localhost/", "amqp://"),
    ],
)
def test_a_wrong_url_is_refused_without_its_password(url, named):
    with pytest.raises(ConfigurationError, match=named) as raised:
        PikaTransport(url)
    assert "s3cr3t" not in str(raised.value)


def test_a_broker_that_is_down_is_named_with_a_remedy():
    with pytest.raises(PublishError, match="refused; check that RabbitMQ is up") as raised:
        PikaTransport(f"amqp://user:hunter2@{LOOPBACK}:{free_port()}/").publish("q", "{}")
    assert "hunter2" not in str(raised.value)
    assert "AMQPConnect" not in str(raised.value)


def test_tls_checks_the_certificate_and_its_name(tmp_path):
    certificate, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), f"subjectAltName=IP:{LOOPBACK}", *files], check=True)
    settings = [
        f"listeners.ssl.1 = {LOOPBACK}:{port}",
        f"ssl_options.certfile = {certificate}",
        f"ssl_options.keyfile = {key}",
    ]
    trusting = urlencode({"ssl_options": {"ca_certs": str(certificate)}})
    with RabbitMqServer(tmp_path, *settings) as server:
        wait_until(lambda: "started TLS" in server.log.read_text())
        with PikaTransport(f"amqps://{LOOPBACK}:{port}/?{trusting}") as transport:
            transport.publish("q", "secret")
            assert transport.pop("q", 30).body == "secret"
        for address in (f"{LOOPBACK}:{port}/", f"localhost:{port}/?{trusting}"):
            with pytest.raises(PublishError, match="CERTIFICATE_VERIFY_FAILED"):
                PikaTransport(f"amqps://{address}").publish("q", "secret")


@pytest.mark.parametrize(
    ("path", "vhost"),
    [
        ("", "/"),
        ("/", "/"),
        ("//", "/"),
        ("//?heartbeat=5", "/"),
        ("/%2F", "/"),
        ("/a", "a"),
        ("//a%20b", "/a b"),
    ],
)
def test_the_vhost_is_read_as_celery_reads_it(path, vhost):
    assert parameters_of(f"amqp://localhost{path}").virtual_host == vhost


def test_two_slashes_reach_the_default_vhost(stage):
    with PikaTransport(f"{stage.broker.address}/") as transport:
        transport.publish(stage.queue, "a")
    assert stage.rig.take_one().body == b"a"
