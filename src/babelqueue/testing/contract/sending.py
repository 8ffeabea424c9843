"""What is sent is what is reserved."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from babelqueue.core.batching import BATCH_BYTES
from babelqueue.core.features import Feature
from babelqueue.exceptions import MessageTooLargeError, UnsupportedError
from babelqueue.testing.contract.rig import (
    PATIENCE,
    QUIET,
    Fixtures,
    Rig,
    bodies,
    envelope,
    require,
)

HEADERS = {"traceparent": "00-ab-cd-01", "note": 'żółć "quoted" \\ 😀'}
TEXT_BODIES = [
    b'{"job":"urn:x","data":{"a":9007199254740993,"b":0.1234567890123456789,"c":10.0,'
    b'"d":[],"e":{},"f":"\\udc80","g":1e400,"h":"\\/"},"attempts":0}',
    ' { "attempts" : 7 ,\n\t"job" : "urn:żółć:😀" } '.encode(),
    b'{"job":"urn:x"}',
    b'{"attempts":"many"}',
    b"[" * 2000,
    b"not json",
    b"null",
]
BINARY_BODIES = [b"", b"\x00", b"\xff\xfe", bytes(range(256))]


class SendingTests(Fixtures):
    def test_messages_arrive_once_and_in_order(self, rig: Rig) -> None:
        sent = rig.fill(20) + rig.fill(1) + rig.fill(20)
        held = rig.take(len(sent))
        rig.assert_same(bodies(held), sent)
        assert {(d.lapses, d.key) for d in held} == {(0, None)}
        rig.ack(*held)
        rig.assert_empty()

    def test_a_large_batch_arrives_whole(self, rig: Rig) -> None:
        sent = rig.fill(8_500)
        received: list[bytes] = []
        while len(received) < len(sent):
            held = rig.take(500)
            received += bodies(held)
            rig.ack(*held)
        rig.assert_same(received, sent)

    def test_empty_batches_do_nothing(self, rig: Rig) -> None:
        rig.send()
        rig.settle()
        assert rig.consumer.renew([]) == []
        rig.assert_empty()

    def test_bodies_arrive_byte_for_byte(self, rig: Rig) -> None:
        sent = TEXT_BODIES + (BINARY_BODIES if rig.quirks.binary_bodies else [])
        rig.send(*sent)
        held = rig.take(len(sent))
        rig.assert_same(bodies(held), sent)
        rig.ack(*held)
        rig.assert_empty()

    def test_identical_bodies_are_separate_messages(self, rig: Rig) -> None:
        body = envelope()
        rig.send(body, body, body)
        for _ in range(3):
            delivery = rig.take_one()
            assert delivery.body == body
            rig.ack(delivery)
        rig.assert_empty()

    def test_one_batch_may_go_to_several_queues(self, rig: Rig) -> None:
        other = rig.dead_letters()
        first, second, third = envelope(1), envelope(2), envelope(3)
        rig.transport.send([rig.outgoing(first), other.outgoing(second), rig.outgoing(third)])
        rig.assert_same(bodies(rig.take(2)), [first, third])
        assert other.take_one().body == second

    def test_headers_arrive_or_are_refused(self, rig: Rig) -> None:
        body = envelope()
        if not rig.traits.headers:
            with pytest.raises(UnsupportedError):
                rig.transport.publish(rig.queue, body, headers=HEADERS)
            rig.assert_empty()
            return
        rig.transport.publish(rig.queue, body, headers=HEADERS)
        delivery = rig.take_one()
        assert delivery.body == body
        assert HEADERS.items() <= delivery.headers.items()

    def test_a_key_arrives_or_is_refused(self, rig: Rig) -> None:
        message = rig.outgoing(envelope(), key=b"customer-7")
        if Feature.ORDERED_KEYS not in rig.traits.features:
            with pytest.raises(UnsupportedError):
                rig.transport.check(message)
            return
        rig.transport.send([message])
        assert rig.take_one().key == b"customer-7"

    def test_the_size_limit_is_the_one_in_the_traits(self, rig: Rig) -> None:
        room = rig.traits.max_message_bytes - len(envelope())
        with pytest.raises(MessageTooLargeError):
            rig.transport.publish(rig.queue, envelope(padding=room + 1))
        largest = envelope(padding=room)
        rig.transport.publish(rig.queue, largest)
        is_intact = rig.take_one().body == largest  # pytest would take minutes to show a diff
        assert is_intact

    def test_reserve_keeps_to_its_limit(self, rig: Rig) -> None:
        rig.fill(10)
        for count in (1, 3, 6):
            rig.take(count)
        assert rig.consumer.reserve(10, QUIET) == []

    def test_reserve_stops_once_it_has_enough_bytes(self, rig: Rig) -> None:
        padding = min(BATCH_BYTES // 4, rig.traits.max_message_bytes // 2)
        left = len(rig.fill(3 * BATCH_BYTES // padding, padding))
        deadline = time.monotonic() + PATIENCE
        while left and time.monotonic() < deadline:
            held = rig.consumer.reserve(100, QUIET)
            sizes = [len(delivery.body) for delivery in held]
            assert sum(sizes[:-1]) < BATCH_BYTES
            rig.ack(*held)
            left -= len(held)
        assert left == 0

    def test_reserve_waits_as_long_as_it_is_told_to(self, rig: Rig) -> None:
        assert rig.consumer.reserve(1, 0) == []
        start = time.monotonic()
        assert rig.consumer.reserve(1, 0.3) == []
        assert time.monotonic() - start >= 0.29

    def test_a_waiting_reserve_returns_when_a_message_arrives(self, rig: Rig) -> None:
        body = envelope()
        sender = threading.Timer(QUIET, rig.send, [body])
        sender.start()
        start = time.monotonic()
        held = rig.consumer.reserve(10, PATIENCE)
        sender.join()
        assert bodies(held) == [body]
        assert time.monotonic() - start < PATIENCE, "it waited for a full batch"

    def test_a_delayed_message_is_not_early_and_holds_up_no_other(
        self, rig: Rig, delay: float
    ) -> None:
        rig.require_delay(600)
        late, soon = envelope(1), envelope(2)
        start = time.monotonic()
        rig.transport.send([rig.outgoing(late, delay=600), rig.outgoing(soon, delay=delay)])
        assert rig.take_one().body == soon
        rig.assert_waited(start, delay)
        assert rig.consumer.reserve(10, QUIET) == []

    def test_a_delayed_message_keeps_its_headers(self, rig: Rig, delay: float) -> None:
        rig.require_delay(delay)
        require(rig.traits.headers, "headers")
        rig.transport.send([rig.outgoing(envelope(), HEADERS, delay=delay)])
        assert HEADERS.items() <= rig.take_one().headers.items()

    def test_counts_follow_the_messages(self, rig: Rig) -> None:
        require(rig.quirks.counts_exactly, "exact counts")
        rig.assert_counts()
        rig.fill(5)
        rig.assert_counts(ready=5)
        held = rig.take(2)
        rig.assert_counts(ready=3, in_flight=2)
        rig.ack(held[0])
        rig.assert_counts(ready=3, in_flight=1)
        if rig.traits.max_delay >= 600:
            rig.transport.send([rig.outgoing(envelope(), delay=600)])
            rig.assert_counts(ready=3, delayed=1, in_flight=1)

    def test_threads_send_on_one_transport(self, rig: Rig) -> None:
        sent = [envelope(number) for number in range(200)]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(rig.send, sent))
        assert sorted(bodies(rig.take(len(sent)))) == sorted(sent)
        assert rig.consumer.reserve(10, QUIET) == []

    def test_competing_consumers_never_share_a_message(self, rig: Rig) -> None:
        sent = rig.fill(400)
        received: list[bytes] = []
        deadline = time.monotonic() + PATIENCE

        def compete(rival: Rig) -> None:
            while len(received) < len(sent) and time.monotonic() < deadline:
                held = rival.consumer.reserve(7, QUIET)
                rival.ack(*held)
                received.extend(bodies(held))

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(compete, [rig.another() for _ in range(4)]))
        assert sorted(received) == sorted(sent)

    def test_a_closed_transport_connects_again(self, rig: Rig) -> None:
        sent = rig.fill(1)
        rig.transport.close()
        rig.transport.close()
        sent += rig.fill(1)
        rig.assert_same(bodies(rig.take(2)), sent)

    def test_raw_publish_pop_and_ack(self, rig: Rig) -> None:
        transport, body = rig.transport, '{"job":"urn:żółć","attempts":0}'
        transport.publish(rig.queue, body)
        message = transport.pop(rig.queue, PATIENCE)
        assert message is not None
        assert (message.body, message.queue) == (body, rig.queue)
        transport.ack(message)
        transport.ack(message)
        assert transport.pop(rig.queue, QUIET) is None
        rig.assert_counts()

    def test_a_popped_body_that_is_not_text_can_be_published_again(self, rig: Rig) -> None:
        require(rig.quirks.binary_bodies, "binary bodies")
        rig.send(b"\xff\x00\xc3")
        message = rig.transport.pop(rig.queue, PATIENCE)
        assert message is not None
        other = rig.dead_letters()
        rig.transport.publish(other.queue, message.body)
        assert other.take_one().body == b"\xff\x00\xc3"
