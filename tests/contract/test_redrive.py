"""Redrive and replay, on every broker."""

import json
import subprocess
import sys

import pytest

from babelqueue import Reject, headers_from_context
from babelqueue.core.features import Feature
from babelqueue.core.messages import REASON_HEADER
from babelqueue.envelope import records
from babelqueue.exceptions import PublishError, UnsupportedError
from babelqueue.redrive import iter_redrive, redrive
from babelqueue.replay import bypass_external_effects, is_replay
from babelqueue.testing.contract.rig import bodies, envelope, require
from babelqueue.testing.contract.scanning import listed
from tests.contract.programs import URN
from tests.contract.stage import across_processes
from tests.support import wait_until

AWKWARD = rb'{"a":9007199254740993,"b":0.1234567890123456789, "c":10.0,"d":[],"e":{},"f":"\udc80"}'
DIES_BEFORE_REMOVING = """
import os, sys
from babelqueue.redrive import redrive
from babelqueue.transports import registry
transport = registry.transport_for(sys.argv[1])
with transport.admin.scan(sys.argv[2]) as scan:
    type(scan).remove = lambda *_: os._exit(9)
redrive(transport, sys.argv[2])
"""


def record(body, queue):
    return records.failure_record(body, records.block("failed", queue, 3, 1.0, error="boom"))


def bury(stage, count, padding=0):
    """The messages as they were published, and as dead letters."""
    originals = [envelope(number, padding) for number in range(count)]
    letters = [record(body, stage.queue) for body in originals]
    stage.dead.send(*letters)
    return originals, letters


def run(stage, **options):
    return redrive(stage.transport, stage.dead.queue, **options)


def is_odd(message):
    return message["data"]["number"] % 2


def reject(data):
    raise Reject("not yet")


def test_a_failed_message_returns_with_its_bytes_key_and_headers(stage):
    traits = stage.transport.traits
    body = b'{"job":"%s","data":%s,"meta":{"id":"m"},"attempts":0,"x":[]}' % (URN.encode(), AWKWARD)
    headers, key = (
        {"tenant": "7"} if traits.headers else {},
        b"k" if Feature.ORDERED_KEYS in traits.features else None,
    )
    stage.transport.send([stage.rig.outgoing(body, headers, key)])
    stage.app(reject).consume(max_messages=1, timeout=30)
    wait_until(lambda: stage.publisher.stats().dead == 1)

    result = run(stage)

    assert (result.redriven, result.skipped) == (1, 0)
    item = result.items[0]
    assert (item.message_id, item.urn, item.reason, item.to) == ("m", URN, "failed", stage.queue)
    back = stage.rig.take_one()
    assert (back.body, dict(back.headers), back.key) == (body, headers, key)
    assert not back.attempts and not back.min_attempts
    wait_until(lambda: stage.publisher.stats().dead == 0)


def test_a_dry_run_changes_nothing(stage):
    _, letters = bury(stage, 30)
    result = run(stage, dry_run=True)
    assert (result.redriven, [item.to for item in result.items]) == (0, [stage.queue] * 30)
    stage.dead.assert_same(bodies(listed(stage.dead)), letters)
    assert listed(stage.rig) == []


def test_max_counts_matches_and_the_rest_stay_in_order(stage):
    _, letters = bury(stage, 30)
    assert run(stage, select=is_odd, max=4).redriven == 4
    moved = [json.loads(body)["data"]["number"] for body in bodies(listed(stage.rig))]
    assert [number % 2 for number in moved] == [1] * 4
    kept = [letter for number, letter in enumerate(letters) if number not in moved]
    stage.dead.assert_same(bodies(listed(stage.dead)), kept)


def test_a_long_pass_moves_each_match_once_and_keeps_the_rest_in_order(stage):
    count = 6_000 if stage.broker.ordered else 60
    originals, letters = bury(stage, count)
    assert run(stage, select=is_odd, max=count // 2 - 20).redriven == count // 2 - 20
    assert run(stage, select=is_odd).redriven == 20
    stage.rig.assert_same(bodies(listed(stage.rig)), originals[1::2])
    stage.dead.assert_same(bodies(listed(stage.dead)), letters[::2])
    wait_until(lambda: stage.publisher.stats().dead == count // 2)


def test_a_filter_that_raises_strands_nothing(stage):
    originals, _ = bury(stage, 30)
    with pytest.raises(ZeroDivisionError):
        run(stage, select=lambda message: 1 / (message["data"]["number"] - 20))
    run(stage)
    stage.rig.assert_same(bodies(listed(stage.rig)), originals)


def test_poison_is_skipped_with_its_reason_and_stays(stage):
    block = records.block("poison", stage.queue, 0, 1.0, error="it is not JSON")
    poison = records.poison_record(b"<html>", block)
    stage.dead.send(poison, record(envelope(), stage.queue))
    result = run(stage)
    assert (result.redriven, result.skipped) == (1, 1)
    assert any("it is not JSON" in item.why_skipped for item in result.items)
    assert bodies(listed(stage.dead)) == [poison]


def test_original_bytes_with_only_a_reason_header_are_redriven(stage):
    require(stage.transport.traits.headers, "headers")
    body = envelope()
    stage.transport.send([stage.dead.outgoing(body, {REASON_HEADER: "boom", "tenant": "7"})])
    assert run(stage, to_queue=stage.queue).redriven == 1
    assert [(d.body, dict(d.headers)) for d in listed(stage.rig)] == [(body, {"tenant": "7"})]


def test_each_letter_of_a_shared_queue_goes_to_its_own_queue(stage):
    other = stage.rig.another(f"{stage.queue}-other")
    stage.broker.create_queue(other.queue)
    ours, theirs = envelope(1), envelope(2)
    stage.dead.send(record(ours, stage.queue), record(theirs, other.queue))
    assert run(stage).redriven == 2
    assert (bodies(listed(stage.rig)), bodies(listed(other))) == ([ours], [theirs])


def test_a_pass_ends_while_a_worker_sends_its_messages_straight_back(stage):
    seen = []
    stage.work(lambda data: seen.append(data) or reject(data))
    stage.publish(*range(30))
    wait_until(lambda: stage.publisher.stats().dead == 30)
    items = []
    for item in iter_redrive(stage.transport, stage.dead.queue):
        items.append(item.message_id)
        wait_until(lambda: len(seen) >= 30 + len(items))
    assert len(items) == len(set(items)) == 30
    wait_until(lambda: stage.publisher.stats().dead == 30)


@across_processes
def test_a_refused_copy_leaves_its_dead_letter(stage):
    _, letters = bury(stage, 3)
    with stage.broker.refusing_writes(stage.queue), pytest.raises(PublishError):
        run(stage)
    stage.dead.assert_same(bodies(listed(stage.dead)), letters)


@across_processes
def test_a_crash_between_the_copy_and_the_removal_loses_nothing(stage):
    originals, _ = bury(stage, 1)
    command = [sys.executable, "-c", DIES_BEFORE_REMOVING, stage.url, stage.dead.queue]
    assert subprocess.run(command).returncode == 9
    assert bodies(listed(stage.rig)) == originals

    def still_dead():
        counts = stage.transport.admin.count(stage.dead.queue)
        return counts.ready + (counts.in_flight or 0)

    wait_until(lambda: still_dead() == 1)


def test_a_replay_skips_external_effects(stage):
    stage.dead.send(record(b'{"job":"%s"}' % URN.encode(), stage.queue))
    if not stage.transport.traits.headers:
        with pytest.raises(UnsupportedError, match="bypass"):
            run(stage, bypass=True)
        return
    assert run(stage, bypass=True).items[0].bypassed
    seen = []

    def handle(data):
        seen.append((is_replay(), bypass_external_effects(lambda: "sent"), headers_from_context()))

    stage.app(handle).consume(max_messages=1, timeout=30)
    assert seen == [(True, None, {"bq-replay-bypass": "1"})]
