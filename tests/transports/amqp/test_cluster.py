from contextlib import suppress

import pytest

from babelqueue.exceptions import PublishError, TransportError
from babelqueue.testing.contract.rig import LONG_LEASE, envelope
from tests.contract.brokers.amqp import RabbitMq
from tests.contract.stage import URN, Stage
from tests.servers.rabbitmq_cluster import rabbitmq_cluster
from tests.support import wait_until


# Longer than all of its own waits together: three starts of 120 s each, and about 300 s more.
@pytest.mark.timeout(720)
def test_a_queue_whose_node_is_away_is_an_outage_and_later_delays_are_on_time(tmp_path):
    with (
        rabbitmq_cluster(tmp_path) as (first, _, home),
        Stage(RabbitMq(first.url), "orders", LONG_LEASE, tmp_path) as stage,
    ):
        RabbitMq(home.url).replace_queue(stage.queue, {})
        admin, handled = stage.transport.admin, []
        stage.work(lambda data: handled.append(data["n"]))
        stage.publisher.publish(URN, {"n": "before"}, delay=0.1)
        stage.publish("at once")
        wait_until(lambda: len(handled) == 2)

        def is_up():
            with suppress(TransportError):
                return admin.count(stage.queue)

        home.stop()
        stage.transport.send([stage.rig.outgoing(envelope(), delay=0.1) for _ in range(100)])
        with pytest.raises(PublishError):
            stage.publish("refused")
        for look in admin.count, admin.scan, admin.purge:
            with pytest.raises(TransportError, match=r"home node .* is down|stopped by supervisor"):
                look(stage.queue)
        home.start()

        wait_until(is_up)
        stage.publish("back")
        wait_until(lambda: "back" in handled, timeout=60)
        for number in range(100):
            stage.publisher.publish(URN, {"n": number}, delay=0.3)
        # RabbitMQ by itself would move nothing for 180 s.
        wait_until(lambda: set(range(100)) <= set(handled), timeout=60)
