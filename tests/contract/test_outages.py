"""A worker outlives its connections."""

import time

import pytest

from tests.contract.stage import assert_idle, over_a_network
from tests.support import wait_until

pytestmark = [over_a_network, pytest.mark.parametrize("lease", [3])]


def start_worker(stage, **options):
    handled = []
    stage.work(lambda data: handled.append(data), **options)
    stage.assert_consumes(handled)
    wait_until(lambda: not stage.publisher.stats().in_flight)
    handled.clear()
    return handled


def test_a_worker_consumes_again_after_the_broker_restarts(private_stage, private_server, caplog):
    handled = start_worker(private_stage)
    private_server.stop()
    wait_until(lambda: "unavailable" in caplog.text)
    assert_idle()
    private_server.start()
    private_stage.assert_consumes(handled)


def test_a_worker_may_start_before_its_broker(private_stage, private_server, caplog):
    handled = []
    private_server.stop()
    private_stage.work(lambda data: handled.append(data))
    wait_until(lambda: "unavailable" in caplog.text)
    private_server.start()
    private_stage.assert_consumes(handled)


def test_a_worker_consumes_again_after_its_socket_goes_silent(stage, proxy, proxied_url):
    handled = start_worker(stage, url=proxied_url)
    proxy.silence()
    proxy.restore()
    stage.assert_consumes(handled)


def test_a_worker_consumes_again_after_its_queue_is_recreated(stage):
    handled = start_worker(stage)
    stage.broker.delete_queue(stage.queue)
    stage.broker.create_queue(stage.queue)
    stage.assert_consumes(handled)


def test_an_ack_from_before_a_queue_was_recreated_skips_nothing_in_the_new_one(stage):
    _, started, gate = stage.work_with_a_gate("old")
    stage.publish("old")
    wait_until(lambda: started)
    stage.broker.delete_queue(stage.queue)
    stage.broker.create_queue(stage.queue)
    stage.publish(*range(3))
    gate.set()
    wait_until(lambda: set(started) == {"old", *range(3)})


def test_an_ack_from_before_a_cut_removes_nothing_that_came_after_it(stage, proxy, proxied_url):
    """A broker may number the deliveries of each connection from the start."""
    stage.publish("before")
    worker = stage.spawn("finish_only_the_first", broker_url=proxied_url, concurrency=2)
    wait_until(lambda: stage.journal("started"))
    proxy.cut()
    stage.publish("after")
    _, unfinished = wait_until(lambda: stage.journal("started")[1:] and stage.journal("started"))
    stage.open_gate_of_spawned_workers()
    wait_until(lambda: stage.journal("finished"))
    time.sleep(1)  # for the ack, which must not be seen to do anything
    worker.kill()

    handled = []
    stage.work(lambda data: handled.append(data["n"]))
    wait_until(lambda: {unfinished, "after"} <= set(handled))


def test_nothing_is_lost_when_connections_are_cut_under_load(stage, proxy, proxied_url):
    handled = set()

    def cut_now_and_then(data):
        if data["n"] % 100 == 50 and data["n"] not in handled:
            proxy.cut()
        handled.add(data["n"])

    stage.publish(*range(300))
    stop = stage.work(cut_now_and_then, url=proxied_url)
    wait_until(lambda: len(handled) == 300 and not stage.publisher.stats().in_flight, timeout=60)
    stop()
    stage.dead.assert_empty()
