"""What happens when a holder keeps, loses or abandons a delivery."""

import time

import pytest

from babelqueue.core.messages import NO_HEADERS, Action, Delivery, Settlement
from babelqueue.testing.contract.rig import QUIET, Fixtures, Rig, envelope, ids, require
from babelqueue.testing.contract.sending import HEADERS
from babelqueue.testing.contract.settling import FINAL_ACTIONS

short_lease = pytest.mark.parametrize("lease", [3], ids=["short lease"])


def _require_leases(rig: Rig) -> None:
    require(rig.traits.renew_every is not None, "leases that lapse")


def _abandon(rig: Rig) -> Delivery:
    """Close the consumer that holds one message, and reserve that message again."""
    rig.close()
    return rig.take_one()


class LeaseTests(Fixtures):
    @short_lease
    def test_only_unsettled_messages_come_back_after_close(self, rig: Rig) -> None:
        acked, unsettled = rig.hold(2)
        rig.ack(acked)
        again = _abandon(rig)
        assert ids([again]) == ids([unsettled])
        rig.ack(again)
        rig.assert_empty()

    @short_lease
    def test_an_abandoned_message_keeps_its_data_and_headers(self, rig: Rig) -> None:
        headers = HEADERS if rig.traits.headers else NO_HEADERS
        start = b'{"job":"urn:x","data":{"attempts":5,"a":9007199254740993,"b":[],"c":10.0},'
        rig.transport.send([rig.outgoing(start + b'"attempts":0}', headers)])
        rig.take_one()
        again = _abandon(rig)
        assert again.body.startswith(start)
        assert headers.items() <= again.headers.items()

    @short_lease
    def test_renewal_keeps_a_message_past_its_lease(self, rig: Rig, lease: int) -> None:
        _require_leases(rig)
        assert rig.traits.renew_every and rig.traits.renew_every <= lease / 2
        held, rival = rig.hold(2), rig.another()
        deadline = time.monotonic() + lease + 1
        while time.monotonic() < deadline:
            assert rig.consumer.renew(held) == []
            assert rival.consumer.reserve(10, QUIET) == []
        rig.ack(*held)
        rig.assert_empty()

    @short_lease
    def test_a_lapsed_holder_changes_nothing(self, rig: Rig, lease: int) -> None:
        _require_leases(rig)
        start = time.monotonic()
        lapsed, rival = rig.hold(len(FINAL_ACTIONS) + 1), rig.another()
        taken = rival.take(len(lapsed))
        rig.assert_waited(start, lease - 1)
        assert ids(taken) == ids(lapsed)
        for action, delivery in zip(FINAL_ACTIONS, lapsed, strict=False):
            rig.assert_stale(rig.settlement(action, delivery))
        assert rig.consumer.renew(lapsed[-1:]) == lapsed[-1:]
        rival.ack(*taken)
        rival.assert_empty()
        rig.dead_letters().assert_empty()

    def test_renew_names_only_the_deliveries_that_are_lost(self, rig: Rig) -> None:
        _require_leases(rig)
        held = rig.hold(3)
        rig.ack(held[1])
        assert rig.consumer.renew(held) == [held[1]]
        rig.ack(held[0], held[2])
        rig.assert_empty()

    @short_lease
    def test_a_message_that_is_left_comes_back_when_its_lease_lapses(
        self, rig: Rig, lease: int
    ) -> None:
        _require_leases(rig)
        start = time.monotonic()
        (held,) = rig.hold(1)
        rig.settle(Settlement(Action.LEAVE, held))
        assert ids(rig.take(1)) == ids([held])
        rig.assert_waited(start, lease - 1)

    @short_lease
    def test_lapses_add_up_survive_a_release_and_end_with_a_retry(self, rig: Rig) -> None:
        require(rig.quirks.counts_lapses, "count of lapses")
        rig.hold(1)
        assert _abandon(rig).lapses == 1
        held = _abandon(rig)
        assert held.lapses == 2
        rig.settle(Settlement(Action.RELEASE, held))
        held = rig.take_one()
        assert held.lapses == 2
        rig.settle(Settlement(Action.RETRY, held, rig.outgoing(envelope())))
        assert rig.take_one().lapses == 0
