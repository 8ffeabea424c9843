"""`Transport.storage`: looking at single messages and workers."""

import pytest

from babelqueue.core.features import Feature
from babelqueue.core.messages import Action, Settlement
from babelqueue.exceptions import MessageNotFoundError
from babelqueue.testing.contract.rig import QUIET, Fixtures, Rig, envelope, needs
from babelqueue.transports.storage import Storage


def _storage(rig: Rig) -> Storage:
    assert rig.transport.storage
    return rig.transport.storage


class StorageTests(Fixtures):
    def test_there_is_storage_exactly_when_it_is_claimed(self, rig: Rig) -> None:
        assert (rig.transport.storage is not None) == (Feature.STORAGE in rig.traits.features)

    @needs(Feature.STORAGE)
    def test_messages_are_listed_by_state_and_paged_without_side_effects(self, rig: Rig) -> None:
        def listed(state: str, after: int = 0, limit: int = 100) -> list[bytes]:
            page = storage.messages(rig.queue, state, after=after, limit=limit)
            return [message.body for message in page]

        storage, (held,), ready, delayed = _storage(rig), rig.hold(1), rig.fill(5), envelope()
        rig.transport.send([rig.outgoing(delayed, delay=600)])
        assert (listed("in_flight"), listed("delayed")) == ([held.body], [delayed])
        third = storage.messages(rig.queue, "ready")[2].position
        assert (listed("ready", limit=3), listed("ready", third)) == (ready[:3], ready[3:])
        assert rig.queue in storage.queues()
        assert [(each.body, each.lapses) for each in rig.take(5)] == [(body, 0) for body in ready]

    @needs(Feature.STORAGE)
    def test_a_message_is_found_and_deleted_by_its_id(self, rig: Rig) -> None:
        storage, doomed, kept = _storage(rig), rig.enqueue(), rig.enqueue()
        held = rig.take_one()
        found = storage.inspect(rig.queue, doomed.summary.id)
        assert (found.body, found.state) == (doomed.body, "in_flight")
        storage.delete(rig.queue, found.id)
        for look_up in (storage.inspect, storage.delete):
            with pytest.raises(MessageNotFoundError):
                look_up(rig.queue, found.id)
        rig.assert_stale(Settlement(Action.RELEASE, held))
        rig.assert_holds_only(kept)

    @needs(Feature.STORAGE)
    def test_a_consumer_is_listed_until_it_closes(self, rig: Rig) -> None:
        def alive() -> list[bool]:
            return [each.alive for each in _storage(rig).workers() if each.queue == rig.queue]

        rig.consumer.reserve(1, QUIET)
        assert alive() == [True]
        rig.close()
        assert alive() == []

    @needs(Feature.STORAGE)
    def test_delays_are_ended_in_the_order_in_which_they_would_end(self, rig: Rig) -> None:
        late, soon = envelope(1), envelope(2)
        rig.transport.send([rig.outgoing(late, delay=600), rig.outgoing(soon, delay=300)])
        for body in (soon, late):
            assert _storage(rig).end_next_delay([rig.queue])
            assert [each.body for each in rig.consumer.reserve(10, 0)] == [body]
        assert not _storage(rig).end_next_delay([rig.queue])
