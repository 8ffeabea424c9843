import json

import pytest

from babelqueue.exceptions import ConfigurationError, PublishError, UnsupportedError
from babelqueue.testing.contract.rig import PATIENCE, envelope
from babelqueue.transports.sqs import SqsTransport
from tests.contract.stage import URN, fail
from tests.support import wait_until
from tests.transports.sqs.tools import number_in

on_both_servers = pytest.mark.parametrize("server", ["sqs", "moto"])


@pytest.fixture
def fifo():
    return True


def test_each_group_runs_in_the_order_sent(stage):
    """Not on moto, which gives one group to several waiting polls at once."""
    handled = {"a": [], "b": []}
    for key in handled:
        stage.publisher.publish_many(URN, [{"key": key, "n": n} for n in range(25)], key=key)
    stage.work(lambda data: handled[data["key"]].append(data["n"]), concurrency=4)
    wait_until(lambda: sum(map(len, handled.values())) == 50)
    assert handled == {"a": list(range(25)), "b": list(range(25))}


def test_followers_wait_for_their_leader_and_keep_all_their_attempts(stage):
    runs, attempts = [], 5

    def handler(data, meta, envelope):
        runs.append((data["n"], envelope["attempts"]))
        if data["n"] < 2:
            fail(data)

    stage.publish(*range(5))
    stage.work(handler, concurrency=4, max_attempts=attempts)
    wait_until(lambda: (4, 0) in runs)
    failures = [(n, attempt) for n in range(2) for attempt in range(attempts)]
    assert runs == [*failures, (2, 0), (3, 0), (4, 0)]
    assert stage.publisher.stats().dead == 2


def test_other_groups_do_not_wait_for_one_that_is_backing_off(stage):
    runs = []

    def handler(data):
        runs.append(data["n"])
        if data["n"] == "leader":
            fail(data)

    stage.publish("leader", "follower")
    stage.work(handler, retry_backoff=600)
    wait_until(lambda: runs)
    stage.publisher.publish_many(URN, [{"n": n} for n in range(3)], key="other")
    wait_until(lambda: 2 in runs)
    assert runs == ["leader", 0, 1, 2]


@on_both_servers
def test_a_redrive_is_not_swallowed_and_neither_is_its_next_dead_letter(stage):
    (message_id,) = stage.publish(1)
    stage.work(fail, max_attempts=1)
    with SqsTransport(stage.url) as operator:
        for _ in range(3):
            dead = operator.pop(stage.dead.queue, PATIENCE)
            record = json.loads(dead.body)
            assert (record["meta"]["id"], record.pop("dead_letter")["attempts"]) == (message_id, 1)
            operator.publish(stage.queue, json.dumps(record | {"attempts": 0}))
            operator.ack(dead)


def test_a_message_that_is_taken_and_published_to_its_own_queue_is_not_swallowed(stage):
    stage.publish(1)
    taken = stage.transport.pop(stage.queue, PATIENCE)
    stage.transport.publish(stage.queue, taken.body)
    stage.transport.ack(taken)
    assert stage.transport.pop(stage.queue, PATIENCE).body == taken.body


def test_the_group_is_the_queue_and_repeats_are_known_by_their_id(stage, spied, spy):
    body = envelope()
    for _ in range(2):
        spied.transport.publish(stage.queue, body)
    entry = spy.entries("send_message_batch")[0]
    assert entry["MessageGroupId"] == stage.queue
    assert entry["MessageDeduplicationId"] == json.loads(body)["meta"]["id"]
    assert stage.publisher.stats().ready == 1


def test_the_group_and_content_deduplication_can_be_chosen(broker, spy, queue):
    transport = SqsTransport("sqs://?fifo=1&group_id=eu&content_dedup=1", client=spy)
    transport.admin.setup(queue, transport.dead_letter_queue(queue))
    transport.publish(queue, envelope())
    (entry,) = spy.entries("send_message_batch")
    assert (entry["MessageGroupId"], "MessageDeduplicationId" in entry) == ("eu", False)


def test_sending_stops_at_the_first_batch_with_a_failure(spied, spy):
    spy.fails = lambda operation, entry: False if number_in(entry) == 19 else None
    with pytest.raises(PublishError) as raised:
        spied.publish_many(URN, [{"n": n} for n in range(30)])
    assert raised.value.unconfirmed == list(range(19, 30))
    assert list(map(number_in, spy.entries("send_message_batch"))) == list(range(20))


@pytest.mark.parametrize(
    ("options", "error"),
    [({"delay": 1}, UnsupportedError), ({"key": "two words"}, ConfigurationError)],
)
def test_what_fifo_cannot_do_is_refused(stage, options, error):
    with pytest.raises(error):
        stage.publisher.publish(URN, {}, **options)
