"""The features behind `EnqueueOptions`: priority, expiry, deduplication, ids and backpressure."""

import copy
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import pytest

from babelqueue.core.features import Feature
from babelqueue.core.messages import Action, Outgoing, Settlement
from babelqueue.exceptions import DuplicateIdError, QueueFull, UnsupportedError
from babelqueue.testing.contract.rig import PATIENCE, QUIET, Fixtures, Rig, bodies, needs

SHORT_TTL = 0.05


def _send_and_outwait(rig: Rig, **options: Any) -> None:
    """Send a message, and return once it has expired."""
    rig.enqueue(ttl=SHORT_TTL, **options)
    time.sleep(2 * SHORT_TTL)


class EnqueueingTests(Fixtures):
    def test_each_option_is_accepted_only_with_its_own_feature(self, rig: Rig) -> None:
        for feature, name, message in [
            (Feature.PRIORITY, "priority", rig.message(priority=1)),
            (Feature.EXPIRY, "ttl", rig.message(ttl=600)),
            (Feature.DEDUPE, "dedupe_key", rig.message(dedupe_key="k")),
            (Feature.OWN_IDS, "id", rig.message(own_id="a")),
            (Feature.BACKPRESSURE, "max_pending", rig.message(max_pending=1)),
        ]:
            if feature in rig.traits.features:
                rig.transport.check(message)
            else:
                with pytest.raises(UnsupportedError, match=rf"\b{name}\b"):
                    rig.transport.check(message)

    def test_send_changes_no_message(self, rig: Rig) -> None:
        options = {"dedupe_key": "k"} if Feature.DEDUPE in rig.traits.features else {}
        batch = [rig.message(**options), rig.message(**options)]
        before = [(copy.copy(each), copy.copy(each.summary)) for each in batch]
        rig.transport.send(batch)
        assert [(each, each.summary) for each in batch] == before

    @needs(Feature.PRIORITY)
    def test_higher_priorities_come_first_and_equals_in_order(self, rig: Rig) -> None:
        sent = [rig.enqueue(priority=priority).body for priority in (0, 5, -1, 5, 0, 2)]
        assert bodies(rig.take(6)) == [sent[at] for at in (1, 3, 5, 0, 4, 2)]

    @needs(Feature.PRIORITY)
    @pytest.mark.parametrize("action", [Action.RELEASE, Action.RETRY])
    def test_a_message_that_comes_back_keeps_its_priority(self, rig: Rig, action: Action) -> None:
        rig.enqueue(priority=2)
        held = rig.take_one()
        lower, higher = rig.enqueue(priority=1), rig.enqueue(priority=3)
        rig.settle(rig.settlement(action, held))
        first, _, last = bodies(rig.take(3))
        assert (first, last) == (higher.body, lower.body)

    @needs(Feature.EXPIRY)
    def test_an_expired_message_is_never_handed_out(self, rig: Rig) -> None:
        _send_and_outwait(rig)
        fresh = rig.enqueue(ttl=600)
        delivery = rig.take_one()
        assert delivery.body == fresh.body
        # The worker needs this, to drop a message that expires while it is prefetched.
        assert delivery.expires_at == pytest.approx(time.time() + 600, abs=PATIENCE)
        assert rig.consumer.reserve(10, QUIET) == []

    @needs(Feature.EXPIRY)
    def test_a_dead_letter_does_not_expire(self, rig: Rig) -> None:
        rig.enqueue(ttl=600)
        rig.settle(rig.settlement(Action.DEAD_LETTER, rig.take_one()))
        assert rig.dead_letters().take_one().expires_at is None

    @needs(Feature.DEDUPE)
    @pytest.mark.parametrize("end", [Action.ACK, Action.DEAD_LETTER])
    def test_a_dedupe_key_holds_until_its_message_ends(self, rig: Rig, end: Action) -> None:
        first, send = rig.enqueue(dedupe_key="k").summary.id, rig.transport.send
        assert send([rig.message(dedupe_key="k")]) == {0: first}
        held = rig.take_one()
        assert send([rig.message(dedupe_key="k")]) == {0: first}
        assert rig.transport.duplicate_of(rig.queue, "k") == first
        rig.settle(rig.settlement(end, held))
        assert rig.transport.duplicate_of(rig.queue, "k") is None
        assert rig.enqueue(dedupe_key="k").body == rig.take_one().body

    @needs(Feature.DEDUPE)
    def test_duplicates_are_reported_by_position_and_kept_apart_by_queue(self, rig: Rig) -> None:
        batch = [rig.message(dedupe_key=key) for key in "abab"]
        batch.append(rig.dead_letters().message(dedupe_key="a"))
        assert rig.transport.send(batch) == {2: batch[0].summary.id, 3: batch[1].summary.id}
        rig.assert_holds_only(*batch[:2])

    @needs(Feature.DEDUPE)
    def test_racing_senders_all_learn_which_message_won(self, rig: Rig) -> None:
        def send(number: int) -> tuple[str, str]:
            message = rig.message(dedupe_key=(key := str(number // 4)))
            return key, (rig.transport.send([message]) or {}).get(0, message.summary.id)

        with ThreadPoolExecutor(8) as pool:
            winners = set(pool.map(send, range(200)))
        assert len(winners) == 50
        assert all(rig.transport.duplicate_of(rig.queue, key) == id for key, id in winners)

    @needs(Feature.DEDUPE, Feature.EXPIRY)
    def test_an_expired_message_frees_its_dedupe_key(self, rig: Rig) -> None:
        _send_and_outwait(rig, dedupe_key="k")
        rig.assert_holds_only(rig.enqueue(dedupe_key="k"))

    @needs(Feature.OWN_IDS)
    def test_an_own_id_is_unique_within_its_queue(self, rig: Rig) -> None:
        first = rig.enqueue(own_id="a")
        rig.dead_letters().enqueue(own_id="a")
        with pytest.raises(DuplicateIdError, match="'a'"):
            rig.transport.send([rig.message(own_id="a")])
        assert rig.transport.send([rig.message(own_id="a", on_conflict="ignore")]) == {0: "a"}
        rig.assert_holds_only(first)

    @needs(Feature.OWN_IDS)
    def test_a_conflict_can_replace_the_earlier_message(self, rig: Rig) -> None:
        rig.enqueue(own_id="a")
        rig.assert_holds_only(rig.enqueue(own_id="a", on_conflict="replace"))

    @needs(Feature.OWN_IDS)
    def test_two_dead_letters_may_share_an_own_id(self, rig: Rig) -> None:
        for _ in range(2):
            rig.enqueue(own_id="a")
            rig.settle(rig.settlement(Action.DEAD_LETTER, rig.take_one()))
        rig.dead_letters().take(2)

    @needs(Feature.OWN_IDS, Feature.DEDUPE)
    def test_a_replacement_that_is_a_duplicate_deletes_nothing(self, rig: Rig) -> None:
        first = rig.enqueue(own_id="a")
        rig.enqueue(own_id="b", dedupe_key="k")
        duplicate = rig.message(own_id="a", on_conflict="replace", dedupe_key="k")
        assert rig.transport.send([duplicate]) == {0: "b"}
        rig.assert_holds_only(first, rig.enqueue(own_id="b", on_conflict="replace", dedupe_key="k"))

    @needs(Feature.BACKPRESSURE)
    def test_waiting_and_running_messages_count_towards_max_pending(self, rig: Rig) -> None:
        sent = [rig.enqueue(max_pending=2) for _ in range(2)]
        held = rig.take_one()
        with pytest.raises(QueueFull, match="max_pending is 2"):
            rig.enqueue(max_pending=2)
        rig.settle(Settlement(Action.ACK, held))
        rig.assert_holds_only(sent[1], rig.enqueue(max_pending=2))

    @needs(Feature.BACKPRESSURE)
    def test_a_send_waits_for_room(self, rig: Rig) -> None:
        rig.enqueue(max_pending=1)
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(rig.enqueue, max_pending=1, timeout=PATIENCE)
            with pytest.raises(TimeoutError):
                waiting.result(QUIET)
            rig.ack(rig.take_one())
        rig.assert_holds_only(waiting.result())

    @needs(Feature.BACKPRESSURE)
    def test_racing_senders_keep_to_max_pending(self, rig: Rig) -> None:
        def send(_: int) -> Outgoing | None:
            with suppress(QueueFull):
                return rig.enqueue(max_pending=30)
            return None

        with ThreadPoolExecutor(8) as pool:
            assert sum(map(bool, pool.map(send, range(100)))) == 30
