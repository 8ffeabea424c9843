"""Messages that share a key."""

from babelqueue.core.features import Feature
from babelqueue.core.messages import Action
from babelqueue.testing.contract.rig import QUIET, Fixtures, Rig, envelope, needs, require


def _send_keyed(rig: Rig, *keys: bytes) -> list[bytes]:
    batch = [rig.outgoing(envelope(number), key=key) for number, key in enumerate(keys)]
    rig.transport.send(batch)
    return [message.body for message in batch]


class KeyTests(Fixtures):
    @needs(Feature.ORDERED_KEYS)
    def test_messages_with_one_key_arrive_in_order(self, rig: Rig) -> None:
        sent = _send_keyed(rig, *[b"a", b"b"] * 5)
        received: dict[bytes | None, list[bytes]] = {b"a": [], b"b": []}
        for _ in sent:
            delivery = rig.take_one()
            received.setdefault(delivery.key, []).append(delivery.body)
            rig.ack(delivery)
        assert received == {b"a": sent[::2], b"b": sent[1::2]}

    @needs(Feature.ORDERED_KEYS)
    def test_a_key_is_with_one_consumer_at_a_time(self, rig: Rig) -> None:
        require(rig.quirks.shares_a_queue, "competing consumers")
        _send_keyed(rig, b"a", b"a")
        rig.take_one()
        assert rig.another().consumer.reserve(10, QUIET) == []

    @needs(Feature.STRICT_KEY_ORDER)
    def test_a_delayed_message_holds_back_only_its_own_key(self, rig: Rig) -> None:
        rig.transport.send([rig.outgoing(envelope(), key=b"a", delay=600)])
        _, free = _send_keyed(rig, b"a", b"b")
        assert rig.take_one().body == free
        assert rig.consumer.reserve(10, QUIET) == []

    @needs(Feature.STRICT_KEY_ORDER)
    def test_a_key_waits_through_a_retry_and_not_for_a_dead_letter(
        self, rig: Rig, delay: float
    ) -> None:
        _, second = _send_keyed(rig, b"a", b"a")
        retry = rig.settlement(Action.RETRY, rig.take_one())
        assert retry.copy
        retry.copy.key, retry.copy.delay = b"a", delay
        rig.settle(retry)
        again = rig.take_one()
        assert again.body != second
        rig.settle(rig.settlement(Action.DEAD_LETTER, again))
        assert rig.take_one().body == second
