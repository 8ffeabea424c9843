"""What each settlement does to a delivery that is still held."""

import time

import pytest

from babelqueue.core.messages import NO_HEADERS, Action, Settlement
from babelqueue.testing.contract.rig import QUIET, Fixtures, Rig, bodies, envelope, require
from babelqueue.testing.contract.sending import BINARY_BODIES, HEADERS, TEXT_BODIES

FINAL_ACTIONS = [Action.ACK, Action.RETRY, Action.DEAD_LETTER, Action.RELEASE]


class SettlingTests(Fixtures):
    def test_a_held_message_goes_to_no_other_consumer(self, rig: Rig) -> None:
        require(rig.quirks.shares_a_queue, "shared queues")
        rig.hold(1)
        assert rig.another().consumer.reserve(10, QUIET) == []

    def test_settlements_may_come_in_any_order(self, rig: Rig) -> None:
        held = rig.hold(6)
        rig.ack(held[5], held[1])
        rig.ack(held[3], held[0], held[4], held[2])
        rig.assert_empty()

    def test_identical_bodies_can_be_held_and_released_together(self, rig: Rig) -> None:
        body = envelope()
        rig.send(body, body)
        first, second = rig.take(2)
        rig.settle(Settlement(Action.ACK, first), Settlement(Action.RELEASE, second))
        rig.ack(rig.take_one())
        rig.assert_empty()

    @pytest.mark.parametrize("delayed", [False, True], ids=["at once", "delayed"])
    def test_retry_replaces_the_message_with_its_copy(
        self, rig: Rig, delay: float, delayed: bool
    ) -> None:
        (held,) = rig.hold(1)
        headers = HEADERS if rig.traits.headers and rig.quirks.retries_by_copy else NO_HEADERS
        body = held.body.replace(b'"attempts":0', b'"attempts":1')
        copy = rig.outgoing(body, headers, delay=delay * delayed)
        start = time.monotonic()
        rig.settle(Settlement(Action.RETRY, held, copy, error="it failed"))
        again = rig.take_one()
        rig.assert_waited(start, copy.delay)
        assert again.body == (body if rig.quirks.retries_by_copy else held.body)
        assert headers.items() <= again.headers.items()
        rig.ack(again)
        rig.assert_empty()

    def test_dead_letter_writes_the_copy_and_removes_the_message(self, rig: Rig) -> None:
        (held,) = rig.hold(1)
        dead = rig.dead_letters()
        headers = HEADERS if rig.traits.headers else NO_HEADERS
        copy = dead.outgoing(envelope(1), headers)
        rig.settle(Settlement(Action.DEAD_LETTER, held, copy, error="it failed"))
        record = dead.take_one()
        assert record.body == copy.body
        assert headers.items() <= record.headers.items()
        rig.assert_empty()

    def test_release_gives_back_the_same_bytes(self, rig: Rig) -> None:
        sent = TEXT_BODIES + (BINARY_BODIES if rig.quirks.binary_bodies else [])
        rig.send(*sent)
        rig.settle(*(Settlement(Action.RELEASE, held) for held in rig.take(len(sent))))
        again = rig.take(len(sent))
        rig.assert_same(bodies(again), sent)
        assert {delivery.lapses for delivery in again} == {0}

    def test_released_messages_go_first_in_the_order_given(self, rig: Rig) -> None:
        sent = rig.fill(6)
        rig.settle(*(Settlement(Action.RELEASE, held) for held in rig.take(3)))
        rig.assert_same(bodies(rig.take(6)), sent)

    def test_a_delayed_release_comes_back_unchanged_and_not_early(
        self, rig: Rig, delay: float
    ) -> None:
        headers = HEADERS if rig.traits.headers else NO_HEADERS
        rig.transport.send([rig.outgoing(envelope(), headers)])
        held = rig.take_one()
        start = time.monotonic()
        rig.settle(Settlement(Action.RELEASE, held, delay=delay))
        again = rig.take_one()
        rig.assert_waited(start, delay)
        assert again.body == held.body
        assert headers.items() <= again.headers.items()

    def test_one_batch_may_mix_actions(self, rig: Rig) -> None:
        batch = list(map(rig.settlement, FINAL_ACTIONS, rig.hold(4)))
        _, retry, dead_letter, release = batch
        assert retry.copy and dead_letter.copy
        rig.settle(*batch)
        retried = retry.copy.body if rig.quirks.retries_by_copy else retry.delivery.body
        held = rig.take(2)
        assert set(bodies(held)) == {retried, release.delivery.body}
        assert rig.dead_letters().take_one().body == dead_letter.copy.body
        rig.ack(*held)
        rig.assert_empty()

    @pytest.mark.parametrize("action", FINAL_ACTIONS, ids=lambda action: action.value)
    def test_settling_twice_changes_nothing(self, rig: Rig, action: Action) -> None:
        (held,) = rig.hold(1)
        rig.ack(held)
        rig.assert_stale(rig.settlement(action, held))
        rig.assert_empty()
        rig.dead_letters().assert_empty()

    def test_a_stale_receipt_does_not_fail_the_rest_of_its_batch(self, rig: Rig) -> None:
        held = rig.hold(3)
        rig.ack(held[1])
        failures = rig.consumer.settle([Settlement(Action.ACK, delivery) for delivery in held])
        assert [failure.settlement.delivery for failure in failures] == [held[1]]
        rig.assert_empty()

    def test_a_receipt_from_before_a_release_is_stale(self, rig: Rig) -> None:
        (first,) = rig.hold(1)
        rig.settle(Settlement(Action.RELEASE, first))
        second = rig.take_one()
        rig.assert_stale(Settlement(Action.ACK, first))
        rig.ack(second)

    def test_closing_a_consumer_leaves_the_leases_of_others(self, rig: Rig) -> None:
        require(rig.quirks.shares_a_queue, "shared queues")
        held = rig.hold(1)
        other = rig.another()
        other.hold(1)
        consumer = other.consumer
        consumer.close()
        consumer.close()
        assert rig.consumer.renew(held) == []
        rig.ack(*held)
