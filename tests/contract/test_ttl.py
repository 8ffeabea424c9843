"""`ttl` and `priority=0`, which every broker accepts."""

import json
import time

from babelqueue import Reject
from babelqueue.redrive import redrive
from tests.contract.programs import URN
from tests.support import wait_until


def test_an_expired_message_is_neither_handled_nor_dead_lettered(stage):
    stage.publisher.publish(URN, {"n": "late"}, ttl=0.001)
    time.sleep(0.01)
    stage.publisher.publish(URN, {"n": "fresh"}, ttl=600, priority=0)
    handled = []
    stop = stage.work(handled.append)
    stage.assert_consumes(handled)
    wait_until(lambda: {"n": "fresh"} in handled)
    stop()
    assert {"n": "late"} not in handled
    wait_until(lambda: not (stats := stage.publisher.stats()).ready and not stats.dead)


def test_a_dead_letter_and_its_redrive_have_no_ttl(stage):
    def reject(data):
        raise Reject("no")

    stage.publisher.publish(URN, {"n": 1}, ttl=600, meta={"ext": {"acme": 1}})
    stop = stage.work(reject)
    wait_until(lambda: stage.publisher.stats().dead)
    stop()
    assert redrive(stage.transport, stage.dead.queue, timeout=0.2).redriven == 1
    again = stage.rig.take_one()
    assert (again.expires_at, json.loads(again.body)["meta"]["ext"]) == (None, {"acme": 1})
