"""Logins, permissions and broken connections, on a broker of their own."""

import logging
import traceback
from urllib.parse import quote, urlsplit

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

from babelqueue import BabelQueue
from babelqueue.exceptions import BabelQueueError, PublishError
from babelqueue.kafka_transport import KafkaTransport
from tests.contract.brokers.kafka import Kafka
from tests.contract.stage import URN, Stage, fail
from tests.servers.base import LOOPBACK, free_port
from tests.servers.kafka import KafkaServer
from tests.servers.proxy import Proxy
from tests.servers.redis_node import make_tls
from tests.support import wait_until

SECRET = "s3cr3t"
PASSWORD = f"{SECRET}@:/?&"
PROPERTIES = """
listeners=PLAINTEXT://{host}:{port},CONTROLLER://{host}:{controller},SASL_SSL://{host}:{secure}
advertised.listeners=PLAINTEXT://{host}:{proxy},SASL_SSL://{host}:{secure}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL
ssl.keystore.type=PEM
ssl.keystore.location={certificate}
sasl.enabled.mechanisms=PLAIN
listener.name.sasl_ssl.plain.sasl.jaas.config=\
org.apache.kafka.common.security.plain.PlainLoginModule required user_ada="{password}";
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS
broker.session.timeout.ms=2000
"""


class GuardedServer(KafkaServer):
    """Sends plain clients back to its proxy. `ada` may log in over TLS, and has no rights."""

    def __init__(self, directory):
        super().__init__(directory)
        self.proxy, self._secure_port = Proxy(self.url), free_port()
        self.ca, certificate = make_tls(self.directory)
        self.more_properties = PROPERTIES.format(
            host=LOOPBACK,
            port=self.port,
            controller=self.controller_port,
            secure=self._secure_port,
            proxy=urlsplit(self.proxy.url).port,
            certificate=certificate,
            password=PASSWORD,
        )

    def url_for_ada(self, password):
        return f"kafka://ada:{quote(password, safe='')}@{LOOPBACK}:{self._secure_port}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = GuardedServer(tmp_path_factory.mktemp("kafka"))
    with server.proxy, server:
        yield server


@pytest.fixture
def stage(server, queue, tmp_path):
    with Stage(Kafka(server.proxy.url), queue, 3, tmp_path) as stage:
        yield stage


def grant(stage, operation, kind, name):
    admin = stage.broker.admin()
    rule = AclBinding(
        ResourceType[kind],
        name,
        ResourcePatternType.LITERAL,
        "User:ada",
        "*",
        AclOperation[operation],
        AclPermissionType.ALLOW,
    )
    admin.create_acls([rule])[rule].result()


def test_a_login_over_tls_works_with_the_documented_rights_and_stays_secret(server, stage, caplog):
    caplog.set_level(logging.DEBUG, "babelqueue")
    shown, trust = [], f"ssl.ca.location={server.ca}"

    def app(password, options):
        url = f"{server.url_for_ada(password)}?group_id=g&{options}"
        transport = stage.enter_context(KafkaTransport(url, debug="conf,security,broker"))
        return BabelQueue(transport=transport, queue=stage.queue, max_attempts=3, retry_backoff=0)

    def refusal(app):
        with pytest.raises(BabelQueueError) as raised:
            app.publish(URN, {})
        shown.extend([repr(app), repr(app.transport), *traceback.format_exception(raised.value)])
        return str(raised.value)

    def assert_refused(app, why):
        # A publish may time out before a busy broker has answered the handshake.
        wait_until(lambda: why in refusal(app))

    assert_refused(app(PASSWORD, "delivery_timeout=1"), "certificate verify failed")
    assert_refused(app(f"{SECRET}?", f"delivery_timeout=1&{trust}"), "Invalid username or password")
    ada = app(PASSWORD, trust)
    ada.register(URN, fail)
    assert_refused(ada, "grant this user")

    grant(stage, "WRITE", "TOPIC", stage.queue)
    grant(stage, "READ", "TOPIC", stage.queue)
    grant(stage, "READ", "GROUP", "g")
    grant(stage, "WRITE", "TOPIC", stage.dead.queue)
    message_id = ada.publish(URN, {})
    ada.consume(max_messages=3, timeout=30)
    assert stage.dead_letter()["meta"]["id"] == message_id
    assert "SASL" in caplog.text
    assert SECRET not in caplog.text + "".join(shown)


def test_a_monitor_that_may_not_read_still_gets_counts(server, stage):
    for topic in (stage.queue, stage.dead.queue):
        grant(stage, "DESCRIBE", "TOPIC", topic)
        grant(stage, "READ", "TOPIC", f"{topic}.removed")
    grant(stage, "DESCRIBE", "GROUP", "monitored")
    stage.publish(1, 2)
    options = f"group_id=monitored&retry_tiers_ms=5&ssl.ca.location={server.ca}"
    stats = stage.app(url=f"{server.url_for_ada(PASSWORD)}?{options}").stats()
    assert (stats.ready, stats.delayed, stats.dead) == (2, None, 0)


def test_publishers_and_workers_outlive_broken_connections_and_a_killed_broker(server, stage):
    handled, proxy = [], server.proxy
    url = f"{stage.url}&socket.timeout.ms=3000&socket.connection.setup.timeout.ms=1000"
    app = stage.publisher = stage.app(url=url)
    stage.work(lambda data: handled.append(data), url=url)
    for hundred in (0, 100, 200):
        stage.publish(*range(hundred, hundred + 100))
        proxy.cut()
    wait_until(lambda: len({data["n"] for data in handled[:]}) == 300)

    proxy.silence()
    with pytest.raises(PublishError) as raised:
        stage.publish("unheard")
    assert raised.value.unconfirmed == [0]
    app.transport.close()
    proxy.restore()
    stage.assert_consumes(handled)

    stage.publish(*range(300, 600))
    server.process.kill()
    server.restart()
    stage.publish(600)
    wait_until(lambda: {data["n"] for data in handled[:]} >= set(range(601)))
