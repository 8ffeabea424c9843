import random
import re
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from pika import BasicProperties

from babelqueue.core.messages import Action, Settlement
from babelqueue.exceptions import PublishError
from babelqueue.testing.contract.rig import bodies, envelope
from babelqueue.transports.amqp import delays
from babelqueue.transports.amqp.delays import LEVELS, MAX_DELAY, STEP_MS, levels_of
from babelqueue.transports.amqp.hosts import Hosts
from babelqueue.transports.amqp.mapping import AmqpMessage
from babelqueue.transports.amqp.topology import Topology
from tests.contract.brokers.amqp import QUORUM
from tests.contract.stage import fail
from tests.support import wait_until


def test_any_delay_is_rounded_up_to_a_sum_of_a_few_levels():
    chance = random.Random(1)
    for delay in [1e-9, 0.1, MAX_DELAY, *(10 ** chance.uniform(-3, 6.8) for _ in range(1000))]:
        waited = sum(STEP_MS << level for level in levels_of(delay)) / 1000
        assert delay <= waited <= delay + STEP_MS / 1000
    assert max(levels_of(100 * MAX_DELAY)) == LEVELS - 1


def test_jittered_delays_each_end_once_and_not_early(stage):
    rig, start = stage.rig, time.monotonic()
    delays = [0.05 * n for n in range(32, 0, -1)]
    stage.transport.send([rig.outgoing(b"%r" % delay, delay=delay) for delay in delays])
    for _ in range(len(delays)):
        delay = float(rig.take_one().body)
        rig.assert_waited(start, delay)
        delays.remove(delay)
    rig.assert_empty()


def test_a_delay_queue_that_was_deleted_is_declared_again_and_not_skipped(stage):
    delay, name = 6553.55, "babelqueue.delay.v2.6553600ms"
    stage.transport.publish_delayed(stage.queue, "a", delay)
    stage.broker.delete_queue(name)
    stage.transport.publish_delayed(stage.queue, "b", delay)
    wait_until(lambda: stage.transport.admin.count(name).ready == 1)
    stage.rig.assert_empty()


def test_every_publisher_waits_for_a_new_delay_queue_until_one_has_sealed_it(stage, monkeypatch):
    waits = []
    creator = stage.transport._publisher.topology()
    creator.route(AmqpMessage(stage.queue, b"", BasicProperties(), delay=0.1))
    clock = SimpleNamespace(time=time.time, monotonic=time.monotonic, sleep=waits.append)
    monkeypatch.setattr("babelqueue.transports.amqp.delays.time", clock)
    for must_wait in (True, False):
        waits.clear()
        stage.app(url=stage.url).transport.publish_delayed(stage.queue, "a", 0.1)
        assert bool(waits) is must_wait


def test_the_longest_delay_is_accepted(stage):
    stage.transport.publish_delayed(stage.queue, envelope(), MAX_DELAY)
    stage.rig.assert_empty()


def test_a_message_may_be_delayed_again_and_its_expiry_does_not_cut_that_short(stage, channel):
    rig = stage.rig
    rig.assert_empty()
    channel.basic_publish("", stage.queue, b"a", BasicProperties(expiration="900"))
    held = rig.take_one()
    for delay in (1.6, 0.1, 0.1):
        start = time.monotonic()
        rig.settle(Settlement(Action.RELEASE, held, delay=delay))
        held = rig.take_one()
        rig.assert_waited(start, delay)


def test_a_full_queue_holds_up_the_delays_of_no_other(stage):
    with stage.broker.refusing_writes(stage.queue):
        stage.transport.send([stage.rig.outgoing(envelope(), delay=0.1)] * 100)
        stage.transport.publish_delayed(stage.dead.queue, "other", 0.1)
        assert stage.dead.take_one().body == b"other"


@pytest.mark.timeout(150)  # The broker starts twice.
def test_what_was_confirmed_survives_a_killed_broker_and_the_absence_of_its_queue(start_private):
    server, stage = start_private(advanced="{dead_letter_worker_publisher_confirm_timeout, 1000}")
    queue = stage.queue
    classic, quorum = (stage.rig.another(f"{queue}-{kind}") for kind in ("classic", "quorum"))
    stage.broker.replace_queue(quorum.queue, QUORUM)
    stage.transport.publish_delayed(queue, "sooner", 0.4)
    stage.broker.delete_queue(queue)
    sent = [envelope(number, padding=number % 2 * 5_000) for number in range(200)]
    messages = [rig.outgoing(body) for body in sent for rig in (classic, quorum)]
    start = time.monotonic()
    stage.transport.send([*messages, stage.rig.outgoing(b"later", delay=6.35)])
    server.process.kill()
    server.restart()
    assert bodies(classic.take(200)) == bodies(quorum.take(200)) == sent
    assert sorted(bodies(stage.rig.take(2))) == [b"later", b"sooner"]
    stage.rig.assert_waited(start, 6.35)


def test_the_documented_permissions_are_enough(start_private):
    page = Path(__file__).parents[3].joinpath("docs/brokers/rabbitmq.md").read_text()
    (pattern,) = re.findall(r"^\^\(orders.*", page, re.MULTILINE)
    rights = [f"default_permissions.{each} = {pattern}" for each in ("configure", "write", "read")]
    _, stage = start_private(*rights)
    with pytest.raises(PublishError, match="ACCESS_REFUSED"):
        stage.transport.publish("other", "{}")
    stage.publish(1)
    for lapses in range(4):
        assert stage.rig.take_one().lapses == lapses
        stage.rig.close()
    stage.work(fail, retry_backoff=0.1, max_attempts=2)
    assert stage.dead_letter()["dead_letter"]["attempts"] == 2


def test_a_queue_with_the_longest_name_has_delays(stage):
    rig = stage.rig.another(stage.queue.ljust(250, "x"))
    stage.transport.publish_delayed(rig.queue, "a", 0.1)
    assert rig.take_one().body == b"a"


def test_a_renewal_counts_for_other_connections_until_it_is_old(start_private, monkeypatch):
    server, stage = start_private()
    with closing(Hosts(server.url).connect()) as connection:
        router = delays.Router(connection)
        assert not router._is_renewed()
        stage.transport.publish_delayed(stage.queue, envelope(), 0.1)
        assert router._is_renewed()
        monkeypatch.setattr(delays, "_RENEWAL_MS", 0)
        assert not router._is_renewed()


def test_a_delay_needs_no_queue_that_lives_on_one_node(stage, monkeypatch):
    """On a cluster, any question about a classic queue whose node was killed goes unanswered."""
    call, declared = Topology.call, {}

    def record(self, method, *arguments, **options):
        if method == "queue_declare" and not options.get("passive"):
            declared[arguments[0]] = options.get("arguments", {}).get("x-queue-type")
        return call(self, method, *arguments, **options)

    stage.broker.replace_queue(stage.queue, QUORUM)
    monkeypatch.setattr(Topology, "call", record)
    stage.transport.publish_delayed(stage.queue, envelope(), 0.1)
    assert set(declared.values()) == {"quorum"}, declared
