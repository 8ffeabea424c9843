import gc
import signal
import threading
import time
from contextlib import suppress

import pytest
from pika import BasicProperties

from babelqueue.exceptions import ConfigurationError, PublishError
from babelqueue.pika_transport import PikaTransport
from babelqueue.testing.contract.rig import bodies, envelope
from babelqueue.transports.admin import Resource
from babelqueue.transports.amqp.mapping import AmqpMessage
from tests.contract.stage import URN
from tests.servers.rabbitmq import RabbitMqServer
from tests.support import wait_until


def test_a_deleted_queue_is_declared_again(stage):
    stage.publish(0)
    stage.broker.delete_queue(stage.queue)
    stage.publish(*range(1, 101))
    assert stage.take_numbers(100) == list(range(1, 101))


def test_a_full_queue_refuses_by_position_and_then_works_again(stage):
    stage.broker.replace_queue(stage.queue, {"x-max-length": 10, "x-overflow": "reject-publish"})
    sent = [envelope(number) for number in range(100)]
    with pytest.raises(PublishError, match="length limit") as raised:
        stage.rig.send(*sent)
    assert raised.value.unconfirmed == list(range(10, 100))
    assert bodies(stage.rig.take(10)) == sent[:10]
    stage.publish(1)
    assert stage.take_numbers(1) == [1]


def test_a_queue_that_cannot_be_declared_fails_only_its_own_messages(stage):
    rig, forbidden = stage.rig, stage.rig.another("amq.reserved")
    with pytest.raises(PublishError, match="ACCESS_REFUSED") as raised:
        stage.transport.send([rig.outgoing(b"a"), forbidden.outgoing(b"b"), rig.outgoing(b"c")])
    assert raised.value.unconfirmed == [1]
    assert bodies(rig.take(2)) == [b"a", b"c"]


def test_a_large_message_that_closes_the_channel_fails_alone(stage):
    small = AmqpMessage(stage.queue, b"small", BasicProperties())
    refused = AmqpMessage(stage.queue, b"x" * 2**20, BasicProperties(user_id="someone else"))
    assert list(stage.transport._publisher.publish([small, refused, small])) == [1]
    assert bodies(stage.rig.take(2)) == [b"small"] * 2


def test_a_publish_right_after_a_timeout_gets_a_new_connection(stage, proxy):
    app = stage.app(url=f"{proxy.url}?socket_timeout=2")
    app.publish(URN, {"n": 1})
    proxy.silence()
    proxy.restore()
    with pytest.raises(PublishError, match="did not answer"):
        app.publish(URN, {"n": 2})
    app.publish(URN, {"n": 3})
    assert stage.take_numbers(2) == [1, 3]


def test_a_name_that_is_too_long_is_refused(stage):
    with pytest.raises(ConfigurationError, match="250 bytes"):
        stage.transport.publish("ż" * 126, "{}")


def test_a_publisher_idle_past_the_heartbeat_keeps_working(stage):
    with PikaTransport(stage.broker.url(1)) as transport:
        transport.publish(stage.queue, "a")
        time.sleep(4)  # The broker hangs up after two or three silent heartbeats.
        transport.publish(stage.queue, "b")
    assert bodies(stage.rig.take(2)) == [b"a", b"b"]


def test_a_transport_that_is_never_closed_leaves_no_thread(stage):
    before = set(threading.enumerate())
    PikaTransport(stage.url).publish(stage.queue, "a")
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_an_interrupted_publish_raises_and_the_next_one_works(stage, proxy):
    def interrupt(*_):
        raise KeyboardInterrupt

    app = stage.app(url=proxy.url)
    app.publish(URN, {"n": 1})
    proxy.silence()
    proxy.restore()
    stage.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, interrupt))
    threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()
    with pytest.raises(KeyboardInterrupt):
        app.publish(URN, {"n": 2})
    proxy.cut()
    app.publish(URN, {"n": 3})
    assert stage.take_numbers(2) == [1, 3]


def test_a_broker_that_blocks_publishers_is_named_and_is_sent_no_more(tmp_path):
    with (
        RabbitMqServer(tmp_path, "vm_memory_high_watermark.absolute = 1MB") as server,
        PikaTransport(f"{server.url}?socket_timeout=2") as transport,
        PikaTransport(f"{server.url}?socket_timeout=2") as closing,
    ):
        wait_until(lambda: "alarm" in server.log.read_text())
        for publisher, queue in [(closing, "other"), *[(transport, "q")] * 3]:
            with pytest.raises(PublishError, match="blocks publishers: low on memory"):
                publisher.publish(queue, "blocked")
        closing.close()
        server.control("set_vm_memory_high_watermark", "0.9")

        def is_accepted():
            with suppress(PublishError):
                transport.publish("q", "accepted")
                return True

        wait_until(is_accepted)
        assert [transport.pop("q", 30).body for _ in range(2)] == ["blocked", "accepted"]
        assert transport.pop("q", 0.2) is None


def test_setup_creates_what_is_missing_once(stage):
    admin, names = stage.transport.admin, (stage.queue, stage.dead.queue)
    missing, there = ([Resource("queue", name, found) for name in names] for found in (False, True))
    assert admin.count(stage.queue).ready == 0
    assert admin.setup(*names, dry_run=True) == missing
    assert admin.setup(*names) == missing
    assert admin.setup(*names) == there
    stage.publish(1, 2)
    assert admin.count(stage.queue).ready == 2
