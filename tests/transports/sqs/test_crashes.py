import signal
import time

import pytest
from babelqueue.transports.sqs.suspects import PRESUMED_DEATHS, Suspects
from babelqueue.transports.sqs.trials import TAGS

from babelqueue.core.messages import SUSPECT_LAPSES, Action, Settlement
from babelqueue.testing.contract.rig import PATIENCE
from babelqueue.transports.sqs import SqsTransport
from babelqueue.worker.policy import FATAL_LAPSES
from tests.contract.stage import URN, fail
from tests.support import wait_until


@pytest.fixture
def all_are_suspects(monkeypatch):
    monkeypatch.setattr(Suspects, "accuse", lambda self, message: True)


@pytest.fixture
def tags(stage, broker):
    url = broker.queue_url(stage.queue)
    return lambda: broker.client.list_queue_tags(QueueUrl=url).get("Tags", {})


def die_holding(stage):
    """As if its worker had died and its lease had lapsed. Returns its lapses at the time."""
    held = stage.rig.take_one()
    stage.rig.close()
    stage.broker.client.change_message_visibility(
        QueueUrl=stage.broker.queue_url(stage.queue),
        ReceiptHandle=held.receipt.message["ReceiptHandle"],
        VisibilityTimeout=0,
    )
    return held.lapses


@pytest.mark.parametrize("lease", [2])
@pytest.mark.parametrize("fifo", [True])
def test_a_killer_on_a_fifo_queue_is_dead_lettered_and_its_group_keeps_its_order(stage):
    payloads = [{"n": n, "kills": n == 5} for n in range(10)]
    stage.publisher.publish_many(URN, payloads)
    for _ in range(FATAL_LAPSES):
        assert stage.spawn("work", concurrency=4).wait(PATIENCE) == -signal.SIGKILL
    rest = []
    stage.work(lambda data: rest.append(data["n"]), concurrency=4)
    wait_until(lambda: 9 in rest)
    assert (stage.journal("finished"), rest) == ([0, 1, 2, 3, 4], [6, 7, 8, 9])
    assert stage.dead_letter()["data"]["n"] == 5


@pytest.mark.usefixtures("all_are_suspects")
class TestOnTrial:
    @pytest.fixture(autouse=True)
    def one_message(self, stage):
        stage.publish(1)

    @pytest.mark.parametrize("server", ["sqs", "moto"])
    def test_two_deaths_make_a_dead_letter_and_leave_only_the_users_tags(self, stage, broker, tags):
        broker.client.tag_queue(QueueUrl=broker.queue_url(stage.queue), Tags={"team": "shop"})
        assert SUSPECT_LAPSES <= die_holding(stage) < die_holding(stage) < FATAL_LAPSES
        stop = stage.work(fail)
        assert "died" in stage.dead_letter()["dead_letter"]["error"]
        stop()
        assert tags() == {"team": "shop"}

    def test_retries_are_no_deaths(self, stage, tags):
        stop = stage.work(fail, max_attempts=8)
        block = stage.dead_letter()["dead_letter"]
        stop()
        assert (block["attempts"], block["error"], tags()) == (8, "the handler failed", {})

    @pytest.mark.parametrize("delay", [0, 0.1], ids=["at once", "delayed"])
    def test_a_release_keeps_the_count_and_a_retry_clears_it(self, stage, delay):
        die_holding(stage)
        stage.rig.settle(Settlement(Action.RELEASE, stage.rig.take_one(), delay=delay))
        stage.rig.close()
        held = stage.rig.take_one()
        assert held.lapses == PRESUMED_DEATHS + 1
        stage.rig.settle(stage.rig.settlement(Action.RETRY, held))
        assert stage.rig.take_one().lapses == PRESUMED_DEATHS

    def test_a_receipt_that_is_handed_on_is_no_death(self, stage, tags):
        stage.rig.consumer.write_receipt(stage.rig.take_one())
        assert tags() == {}

    def test_a_suspect_is_kept_until_its_death_is_struck_out(self, stage, spied, spy, tags):
        rig = stage.rig_on(spied.transport)
        retry = rig.settlement(Action.RETRY, rig.take_one())
        spy.denied = {"untag_queue"}
        (failure,) = rig.consumer.settle([retry])
        assert "sqs:UntagQueue" in str(failure.error)
        rig.assert_counts(in_flight=1)
        spy.denied = set()
        rig.settle(retry)
        assert tags() == {}

    @pytest.mark.parametrize("first_denied", ["list_queue_tags", "tag_queue"])
    def test_without_permission_it_runs_alone_and_the_log_says_what_to_allow(
        self, stage, spied, spy, caplog, first_denied
    ):
        spy.denied = {first_denied, "untag_queue"}
        rig = stage.rig_on(spied.transport)
        for _ in range(3):
            held = rig.take_one()
            assert SUSPECT_LAPSES <= held.lapses < FATAL_LAPSES
            rig.settle(rig.settlement(Action.RETRY, held))
        assert caplog.text.count("allow sqs:") == 1
        assert len(spy.requests("list_queue_tags")) == 1

    def test_the_tags_of_other_trials_are_left_alone(self, stage, broker, tags):
        others = dict.fromkeys(TAGS, f"another 2 {int(time.time())}")
        broker.client.tag_queue(QueueUrl=broker.queue_url(stage.queue), Tags=others)
        assert (die_holding(stage), tags()) == (PRESUMED_DEATHS, others)

    def test_abandoned_tags_are_removed(self, stage, broker, tags):
        others = dict.fromkeys(TAGS, f"another 2 {int(time.time()) - 86_400}")
        broker.client.tag_queue(QueueUrl=broker.queue_url(stage.queue), Tags=others)
        die_holding(stage)
        assert [record.split()[1] for record in tags().values()] == ["1"]

    @pytest.mark.parametrize("lease", [1])
    def test_a_suspect_keeps_its_attempts_while_it_waits_for_empty_lanes(self, stage, lease):
        held = stage.rig.take_one()
        stage.rig.settle(Settlement(Action.RELEASE, held))
        with SqsTransport(stage.url) as rival:
            assert rival.pop(stage.queue, 2 * lease) is None
        assert stage.rig.take_one().min_attempts == held.min_attempts
