"""What transactions rest on: batches that commit whole, alone or with an ack."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from babelqueue.core.features import Feature
from babelqueue.core.messages import Action, Settlement
from babelqueue.exceptions import DuplicateIdError, LeaseLostError, QueueFull
from babelqueue.testing.contract.rig import PATIENCE, QUIET, Fixtures, Rig, needs


class AtomicityTests(Fixtures):
    @needs(Feature.ATOMIC_BATCHES)
    def test_a_batch_is_never_seen_in_part(self, rig: Rig) -> None:
        other = rig.dead_letters()
        batch = [rig.message(), *(other.message() for _ in range(3_000))]
        with ThreadPoolExecutor() as pool:
            sending = pool.submit(rig.transport.send, batch)
            rig.take_one()
            assert rig.transport.admin.count(other.queue).ready in (3_000, None)
        sending.result(PATIENCE)

    @needs(Feature.ATOMIC_BATCHES, Feature.OWN_IDS)
    def test_a_conflict_undoes_the_whole_batch(self, rig: Rig) -> None:
        other = rig.dead_letters()
        other.enqueue(own_id="a")
        with pytest.raises(DuplicateIdError):
            rig.transport.send([rig.message(), other.message(own_id="a"), rig.message()])
        rig.assert_empty()

    @needs(Feature.ATOMIC_BATCHES, Feature.BACKPRESSURE)
    def test_a_batch_that_does_not_fit_adds_nothing(self, rig: Rig) -> None:
        with pytest.raises(QueueFull):
            rig.transport.send([rig.message(max_pending=2) for _ in range(3)])
        rig.assert_empty()

    @needs(Feature.PUBLISH_WITH_ACK)
    def test_an_ack_commits_its_new_messages(self, rig: Rig) -> None:
        (held,), other = rig.hold(1), rig.dead_letters()
        new = [other.message(), other.message()]
        assert not rig.consumer.ack_and_send(held, new)
        rig.assert_stale(Settlement(Action.RELEASE, held))
        rig.assert_empty()
        other.assert_holds_only(*new)

    @needs(Feature.PUBLISH_WITH_ACK)
    def test_a_stale_ack_sends_nothing(self, rig: Rig) -> None:
        (held,), other = rig.hold(1), rig.dead_letters()
        rig.settle(Settlement(Action.RELEASE, held))
        with pytest.raises(LeaseLostError):
            rig.consumer.ack_and_send(held, [other.message()])
        assert other.consumer.reserve(10, QUIET) == []
        assert rig.take_one().body == held.body

    @needs(Feature.PUBLISH_WITH_ACK, Feature.OWN_IDS)
    def test_a_refused_message_undoes_the_ack(self, rig: Rig) -> None:
        (held,), other = rig.hold(1), rig.dead_letters()
        taken = other.enqueue(own_id="a")
        with pytest.raises(DuplicateIdError):
            rig.consumer.ack_and_send(held, [other.message(), other.message(own_id="a")])
        rig.ack(held)
        other.assert_holds_only(taken)

    @needs(Feature.PUBLISH_WITH_ACK, Feature.DEDUPE)
    def test_an_ack_frees_its_dedupe_key_for_its_new_messages(self, rig: Rig) -> None:
        rig.enqueue(dedupe_key="k")
        new = [rig.message(dedupe_key="k"), rig.message(dedupe_key="k")]
        assert rig.consumer.ack_and_send(rig.take_one(), new) == {1: new[0].summary.id}
        rig.assert_holds_only(new[0])
