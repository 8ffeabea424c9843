import pytest

from babelqueue.exceptions import TransportError
from babelqueue.redrive import redrive
from babelqueue.testing.contract.rig import bodies
from babelqueue.testing.contract.scanning import listed
from babelqueue.transports.registry import transport_for
from tests.contract.test_redrive import bury, is_odd, record, run


@pytest.mark.parametrize("options", [{"partitions": 3}])
def test_skipped_records_are_not_written_again_and_removed_ones_are_gone_for_all(stage, kafka):
    _, letters = bury(stage, 40)
    assert run(stage, select=is_odd).redriven == 20
    assert sorted(each.value() for each in kafka.read(stage.dead.queue, 40)) == sorted(letters)
    with transport_for(f"{kafka.address}?group_id={stage.queue}-other") as other:
        assert other.admin.count(stage.dead.queue).ready == 20
        assert redrive(other, stage.dead.queue, select=is_odd).redriven == 0
    assert stage.transport.admin.purge(stage.dead.queue) == 20
    assert stage.publisher.stats().dead == 0


def test_removals_do_not_apply_to_a_topic_that_was_created_again(stage, kafka):
    bury(stage, 3)
    run(stage)
    kafka.delete_queue(stage.dead.queue)
    kafka.create_queue(stage.queue)
    _, letters = bury(stage, 3)
    assert bodies(listed(stage.dead)) == letters


def test_an_old_message_is_redriven_with_a_new_timestamp(stage, kafka):
    stage.dead.send(record(b'{"job":"urn:a","meta":{"created_at":5}}', stage.queue))
    run(stage)
    assert kafka.read(stage.queue, 1)[0].timestamp()[1] > 5


def test_purge_says_to_stop_the_groups_workers(stage):
    stage.rig.hold(1)
    with pytest.raises(TransportError, match="stop them first"):
        stage.transport.admin.purge(stage.queue)
