"""Delays under the policies that operators put on every queue. Each test has a vhost of its own."""

import json
import time
from contextlib import ExitStack

import pytest
from pika import BasicProperties

from babelqueue.testing.contract.rig import LONG_LEASE, PATIENCE, bodies
from babelqueue.transports.amqp import delays
from tests.contract.brokers.amqp import QUORUM, RabbitMq
from tests.contract.stage import Stage, fail
from tests.servers.rabbitmq import RabbitMqServer
from tests.support import wait_until

pytestmark = pytest.mark.timeout(150)

DEAD_LETTERING = {"dead-letter-exchange": "my-dlx", "dead-letter-routing-key": "my-routing-key"}
POLICIES = {
    "dead-lettering": DEAD_LETTERING,
    "limits": {"max-length": 1_000, "overflow": "drop-head", "message-ttl": 60_000},
    "delivery-limit": {"delivery-limit": 3},
    "expires": {"expires": 6_000},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("policies")
    rights = {"user": "guest", "configure": ".*", "write": ".*", "read": ".*"}
    everywhere = {"name": "all", "pattern": ".*", "apply-to": "queues", "priority": 0}
    vhosts = POLICIES | {"upgraded": DEAD_LETTERING}
    definitions = {
        "users": [{"name": "guest", "password": "guest", "tags": ""}],
        "vhosts": [{"name": name} for name in vhosts],
        "permissions": [rights | {"vhost": name} for name in vhosts],
        "policies": [everywhere | {"vhost": name, "definition": vhosts[name]} for name in vhosts],
    }
    (home / "definitions.json").write_text(json.dumps(definitions))
    retry_sooner = "{dead_letter_worker_publisher_confirm_timeout, 1000}"
    (home / "advanced.config").write_text(f"[{{rabbit, [{retry_sooner}]}}].")
    with RabbitMqServer(home, f"load_definitions = {home / 'definitions.json'}") as server:
        yield server


@pytest.fixture
def stage_in(server, queue, tmp_path):
    with ExitStack() as running:
        yield lambda vhost: running.enter_context(
            Stage(RabbitMq(server.url + vhost), queue, LONG_LEASE, tmp_path)
        )


@pytest.mark.parametrize("policy", ["dead-lettering", "limits", "delivery-limit"])
def test_delays_and_retries_arrive(stage_in, policy):
    stage = stage_in(policy)
    with stage.broker.channel() as channel:
        channel.exchange_declare("my-dlx", "fanout")
        channel.queue_declare("caught", durable=True)
        channel.queue_bind("caught", "my-dlx")
    sent = [b"%d" % tenths for tenths in range(1, 8)]
    stage.transport.send([stage.rig.outgoing(body, delay=int(body) / 10) for body in sent])
    wait_until(lambda: stage.publisher.stats().ready == len(sent))  # with no consumer to help
    held = stage.rig.take(len(sent))
    assert sorted(bodies(held)) == sent
    stage.rig.ack(*held)
    stage.rig.close()
    stage.publish(1)
    stage.work(fail, max_attempts=3, retry_backoff=0.15)
    assert stage.dead_letter()["dead_letter"]["attempts"] == 3
    assert stage.transport.admin.count("caught").ready == 0


def test_delay_queues_that_are_in_use_do_not_expire(stage_in, monkeypatch):
    monkeypatch.setattr(delays, "_RENEWAL_MS", 1_000)
    monkeypatch.setattr(delays, "_CHECK_SECONDS", 0.25)
    stage = stage_in("expires")
    start, arrived = time.monotonic(), []
    stage.transport.publish_delayed(stage.queue, "long", 12.75)
    while b"long" not in arrived:
        assert time.monotonic() < start + PATIENCE
        stage.transport.publish_delayed(stage.queue, "short", 0.1)
        arrived += bodies([stage.rig.take_one()])
    stage.rig.assert_waited(start, 12)


def test_listing_never_runs_a_message_into_the_delivery_limit(stage_in):
    stage = stage_in("delivery-limit")
    stage.broker.replace_queue(stage.queue, QUORUM)
    sent = stage.rig.fill(10)
    for _ in range(8):
        with stage.transport.admin.scan(stage.queue) as scan:
            assert [each.body for batch in scan for each in batch] == sent


def delay_as_the_first_version_did(channel, queue, sent):
    """Each body waits in the queue of 200 ms, and then in that of 100 ms."""
    due, last, first = (f"babelqueue.delay.{name}" for name in ("due", "100ms", "200ms"))

    def declare(name, wait_ms, next_exchange):
        safely = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
        waiting = {"x-message-ttl": wait_ms, "x-dead-letter-exchange": next_exchange}
        channel.queue_declare(name, durable=True, arguments=QUORUM | safely | waiting)

    channel.queue_declare(queue, durable=True)
    channel.exchange_declare(due, "direct", durable=True)
    declare(f"{queue}.due", 1, "")
    channel.queue_bind(f"{queue}.due", due, queue)
    for level, (name, below) in enumerate([(last, due), (first, last)]):
        channel.exchange_declare(name, "headers", durable=True)
        declare(name, 100 << level, below)
        channel.queue_bind(name, name, "", {f"bq-delay-{level}": "1"})
    properties = BasicProperties(headers={"bq-delay-0": "1", "bq-delay-1": "1", "tenant": "a"})
    for body in sent:
        channel.basic_publish(first, queue, body, properties)


@pytest.mark.parametrize("vhost", ["upgraded", "delivery-limit"], ids=["stranded", "waiting"])
def test_what_the_first_versions_delay_queues_hold_arrives(stage_in, vhost):
    stage, sent = stage_in(vhost), [b"%02d" % number for number in range(50)]
    other = stage.rig.another(f"{stage.queue}-other")
    with stage.broker.channel() as channel:
        delay_as_the_first_version_did(channel, stage.queue, sent)
        delay_as_the_first_version_did(channel, other.queue, [b"other"])
    held = stage.rig.take(len(sent))
    assert sorted(bodies(held)) == sent
    assert held[0].headers == {"tenant": "a"}
    assert other.take_one().body == b"other"
    stage.rig.assert_empty()
