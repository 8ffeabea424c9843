"""Whatever a handler or a message does, the message is accounted for and the worker lives."""

import asyncio
import json
import logging
import sys
import time

import pytest

from babelqueue.envelope.rules import INT64_MAX
from babelqueue.redrive import redrive
from babelqueue.testing.contract.rig import PATIENCE
from babelqueue.testing.contract.scanning import listed
from babelqueue.transports.registry import transport_for
from tests.contract.stage import URN, across_processes, fail
from tests.support import FRAGILE_DATA, wait_until


def body(data=b"{}", attempts=0, urn=URN):
    return b'{"job":"%b","data":%b,"attempts":%b}' % (
        urn.encode(),
        data,
        json.dumps(attempts).encode(),
    )


def nested(depth):
    return b'{"a":' * depth + b"1" + b"}" * depth


def failing_except_when_alive(handled, error=fail):
    def handler(data):
        handled.append(data)
        if data != {"n": "alive"}:
            error(data)

    return handler


def test_a_message_that_always_fails_is_dead_lettered_and_logged(stage, caplog):
    handled = []
    (message_id,) = stage.publish(1)
    stop = stage.work(failing_except_when_alive(handled))
    record = stage.dead_letter()
    stop()
    expected = {
        "reason": "failed",
        "error": "the handler failed",
        "exception": "RuntimeError",
        "original_queue": stage.queue,
        "attempts": 3,
    }
    assert expected.items() <= record["dead_letter"].items()
    assert (record["meta"]["id"], len(handled)) == (message_id, 3)
    for part in (message_id, URN, "Traceback", "RuntimeError"):
        assert part in caplog.text
    stage.rig.assert_empty()


def test_an_unknown_urn_is_dead_lettered_and_logged(stage, caplog):
    message_id = stage.publisher.publish("urn:test:unknown", {})
    stage.work(fail)
    assert stage.dead_letter()["dead_letter"]["reason"] == "unknown_urn"
    assert message_id in caplog.text
    assert "urn:test:unknown" in caplog.text


@pytest.mark.parametrize("wrapped", [False, True], ids=["async def", "wrapper"])
def test_an_awaitable_is_awaited_before_its_message_is_settled(stage, wrapped):
    async def fail_later(data):
        await asyncio.sleep(0.01)
        fail(data)

    stage.publish(1)
    stage.work((lambda data: fail_later(data)) if wrapped else fail_later)
    assert stage.dead_letter()["dead_letter"]["error"] == "the handler failed"


def test_retries_and_the_dead_letter_hold_the_original_bytes(stage):
    seen = []

    def spoil(data, meta, envelope):
        seen.append(repr(data))
        data.clear()
        data["card"] = meta["card"] = envelope["card"] = "decrypted"
        fail(data)

    stage.rig.send(body(FRAGILE_DATA))
    stage.work(spoil)
    record = stage.dead_body()
    assert FRAGILE_DATA in record
    assert b"decrypted" not in record
    assert seen == [repr(json.loads(FRAGILE_DATA))] * 3


@across_processes
def test_data_survives_a_crash_a_retry_dead_lettering_and_a_redrive(stage):
    data = b'{"n":1,"gated":true,"fails":true,"fragile":%b}' % FRAGILE_DATA
    stage.rig.send(body(data))
    crashing = stage.spawn("work", broker_url=stage.broker.url(lease=2))
    wait_until(lambda: stage.journal("started"))
    crashing.kill()
    crashing.wait()
    stop = stage.work(fail, max_attempts=4, retry_backoff=0.1)
    wait_until(lambda: stage.publisher.stats().dead)
    stop()
    (letter,) = listed(stage.dead)
    assert data in letter.body
    assert redrive(stage.transport, stage.dead.queue).redriven == 1
    assert data in stage.rig.take_one().body


@across_processes
def test_odd_messages_come_back_whole_from_a_holder_that_vanished(stage):
    data = b'{"attempts":7,"deep":%b}' % nested(500)
    counts = [None, -5, INT64_MAX]
    stage.rig.send(*(body(data, attempts) for attempts in counts), body(nested(2_000)))
    holder = stage.rig_on(stage.enter_context(transport_for(stage.broker.url(lease=2))))
    holder.take(4)
    holder.close()
    stop = stage.work(fail, max_attempts=2)
    letters = stage.dead.take(4)
    stage.dead.ack(*letters)
    stop()
    assert sum(data in letter.body for letter in letters) == len(counts)
    stage.rig.assert_empty()


@pytest.mark.parametrize(
    ("sent", "reason", "attempts"),
    [
        pytest.param(body(attempts=None), "failed", 3, id="null attempts"),
        pytest.param(body(attempts=-5), "failed", 3, id="negative attempts"),
        pytest.param(body(attempts=INT64_MAX), "failed", INT64_MAX, id="most attempts"),
        pytest.param(body(urn="urn:" + "x" * 296), "unknown_urn", 3, id="long urn"),
        pytest.param(body(nested(512)), "failed", 3, id="512 deep"),
        pytest.param(body(nested(20_000)), "poison", 0, id="too deep"),
        pytest.param(body(b"[]"), "poison", 0, id="empty php array"),
        pytest.param(b"not json", "poison", 0, id="not json"),
    ],
)
def test_an_odd_message_ends_as_a_dead_letter(stage, sent, reason, attempts):
    handled = []
    stage.rig.send(sent)
    stop = stage.work(failing_except_when_alive(handled))
    block = stage.dead_letter()["dead_letter"]
    assert (block["reason"], block["attempts"]) == (reason, attempts)
    stage.assert_consumes(handled)
    stop()
    stage.rig.assert_empty()


def test_a_message_with_a_300_byte_urn_is_retried_and_handled(stage):
    urn, attempts = "urn:" + "x" * 296, []

    def fail_once(data, meta, envelope):
        attempts.append(envelope["attempts"])
        if len(attempts) == 1:
            fail(data)

    app = stage.app()
    app.register(urn, fail_once)
    app.publish(urn, {})
    app.run(max_messages=2, timeout=PATIENCE)
    assert attempts == [0, 1]
    stage.rig.assert_empty()


class UnprintableError(Exception):
    def __str__(self):
        raise ValueError("no text")


def raising(error):
    def raise_it(data):
        raise error

    return raise_it


@pytest.mark.parametrize(
    "misbehave",
    [
        pytest.param(raising(ValueError("\udc80")), id="lone surrogate"),
        pytest.param(raising(ValueError("x" * 5_000_000)), id="5 MB"),
        pytest.param(raising(UnprintableError()), id="unprintable"),
        pytest.param(sys.exit, id="sys.exit"),
    ],
)
def test_an_odd_exception_ends_in_a_small_readable_dead_letter(stage, misbehave):
    handled = []
    stage.publish(1)
    stage.work(failing_except_when_alive(handled, misbehave), max_attempts=2)
    record = stage.dead_body()
    assert len(record) < 64_000
    assert json.loads(record.decode())["dead_letter"]["attempts"] == 2
    stage.assert_consumes(handled)


@pytest.mark.parametrize("on_loop", [False, True], ids=["threads", "async"])
def test_a_concurrent_handler_that_exits_costs_no_lane(stage, on_loop):
    handled = []
    handler = failing_except_when_alive(handled, sys.exit)

    async def handle_on_loop(data):
        handler(data)

    stage.publish(*range(4))
    stage.work(handle_on_loop if on_loop else handler, concurrency=2, max_attempts=1)
    stage.dead.ack(*stage.dead.take(4))
    stage.assert_consumes(handled)


@pytest.mark.parametrize(
    ("attempts", "waits"), [(0, [2, 3]), (10_000, [3])], ids=["first attempts", "attempt 10,000"]
)
def test_backoff_grows_up_to_its_cap(stage, attempts, waits):
    times = []

    def note_and_fail(data):
        times.append(time.monotonic())
        if len(times) <= len(waits):
            fail(data)

    stage.rig.send(body(attempts=attempts))
    stage.work(
        note_and_fail,
        max_attempts=20_000,
        retry_backoff=2,
        retry_backoff_multiplier=100,
        retry_backoff_max=3,
    )
    wait_until(lambda: len(times) > len(waits))  # Without the cap, that would take minutes.
    for at, wait in enumerate(waits):
        stage.rig.assert_waited(times[at], wait, until=times[at + 1])


@across_processes
def test_a_message_whose_dead_letter_is_refused_is_kept_while_others_flow(stage, caplog):
    handled = []
    (message_id,) = stage.publish(1)

    def complaints():
        about_the_queue = (r for r in caplog.records if stage.dead.queue in r.getMessage())
        return [r for r in about_the_queue if r.levelno >= logging.ERROR and not r.exc_info]

    with stage.broker.refusing_writes(stage.dead.queue):
        stop = stage.work(failing_except_when_alive(handled), max_attempts=1)
        wait_until(complaints)
        stage.assert_consumes(handled)
        time.sleep(1)  # long enough to show a loop
        assert len(complaints()) < 20
        assert handled.count({"n": 1}) < 20
    assert stage.dead_letter()["meta"]["id"] == message_id
    stop()
    stage.rig.assert_empty()


@across_processes
def test_a_worker_that_stops_while_its_dead_letter_is_refused_keeps_the_original(stage):
    handled = []
    stage.publish(1)
    with stage.broker.refusing_writes(stage.dead.queue):
        stop = stage.work(failing_except_when_alive(handled), max_attempts=1)
        wait_until(lambda: handled)
        stop()
    assert stage.take_numbers(1) == [1]


def test_a_native_laravel_job_is_released_byte_for_byte_without_spinning(stage, caplog):
    job = (
        rb'{"uuid":"7c9e","displayName":"App\\Jobs\\Ship","job":"Illuminate\\Queue\\CallQueued'
        rb'Handler@call","maxTries":null,"data":{"command":"O:4:\"Ship\":0:{}","url":"a\/b",'
        rb'"tags":[]},"id":"x1","attempts":0}'
    )
    caplog.set_level(logging.INFO, "babelqueue")
    stage.rig.send(job)
    start = time.monotonic()
    stop = stage.work(fail, on_unknown_urn="release")
    wait_until(lambda: caplog.text.count("is left for another worker") >= 3)
    stop()
    releases = caplog.text.count("is left for another worker")
    assert releases <= 3 + 2 * (time.monotonic() - start)
    assert stage.rig.take_one().body == job
