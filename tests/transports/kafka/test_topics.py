"""No topic that we create lets the broker delete a message that is still wanted."""

import pytest

from babelqueue.core.messages import Action
from babelqueue.exceptions import TransportError
from babelqueue.testing.contract.rig import envelope
from tests.contract.stage import URN

MONTH_MS = 30 * 86_400_000


@pytest.fixture
def options():
    return {"retry_tiers_ms": f"5,{MONTH_MS}"}


def test_setup_keeps_dead_letters_for_ever_and_parked_records_past_their_delay(stage, kafka):
    assert kafka.setting(stage.dead.queue, "retention.ms") == "-1"
    assert int(kafka.setting(f"{stage.queue}.retry.2", "retention.ms")) > MONTH_MS


def test_topics_that_a_first_write_creates_are_kept_as_long(stage, kafka):
    rig = stage.rig.another(f"{stage.queue}-new")
    stage.publisher.publish(URN, {}, queue=rig.queue, delay=MONTH_MS / 1000)
    dead, retried = rig.hold(2)
    rig.settle(rig.settlement(Action.DEAD_LETTER, dead), rig.settlement(Action.RETRY, retried))
    assert kafka.setting(f"{rig.queue}.dlq", "retention.ms") == "-1"
    assert kafka.setting(f"{rig.queue}.retry.1", "message.timestamp.type") == "LogAppendTime"
    assert int(kafka.setting(f"{rig.queue}.retry.2", "retention.ms")) > MONTH_MS


@pytest.mark.parametrize("options", [{"retry_tiers_ms": 5, "allow.auto.create.topics": "false"}])
def test_no_write_creates_a_topic_when_the_url_forbids_it(stage):
    with pytest.raises(TransportError, match="babelqueue setup"):
        stage.transport.publish_delayed(f"{stage.queue}-new", envelope(), 5)
