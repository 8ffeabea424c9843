"""Listing, removing and purging, which redrive and the operator's commands rest on."""

from babelqueue.core.features import Feature
from babelqueue.core.messages import Delivery
from babelqueue.testing.contract.rig import Fixtures, Rig, bodies, envelope, ids

_SEVERAL_BATCHES = 60, 40_000
"""A count of messages, and the padding of each."""


def listed(rig: Rig) -> list[Delivery]:
    with rig.transport.admin.scan(rig.queue) as scan:
        return [delivery for batch in scan for delivery in batch]


class ScanningTests(Fixtures):
    def test_a_scan_of_an_empty_queue_ends(self, rig: Rig) -> None:
        assert listed(rig) == []
        assert rig.transport.admin.purge(rig.queue) == 0

    def test_a_scan_leaves_every_message_in_its_place(self, rig: Rig) -> None:
        sent = rig.fill(*_SEVERAL_BATCHES)
        with rig.transport.admin.scan(rig.queue) as abandoned:
            assert next(iter(abandoned))
        rig.assert_same(bodies(listed(rig)), sent)
        rig.assert_same(bodies(rig.take(len(sent))), sent)

    def test_a_scan_shows_headers_and_keys(self, rig: Rig) -> None:
        headers = {"tenant": "7"} if rig.traits.headers else {}
        key = b"customer-7" if Feature.ORDERED_KEYS in rig.traits.features else None
        rig.transport.send([rig.outgoing(envelope(), headers, key)])
        assert [(dict(found.headers), found.key) for found in listed(rig)] == [(headers, key)]

    def test_a_scan_removes_only_what_it_is_told_to(self, rig: Rig) -> None:
        sent = rig.fill(*_SEVERAL_BATCHES)
        unwanted = set(sent[1::2])
        with rig.transport.admin.scan(rig.queue) as scan:
            for batch in scan:
                scan.remove([delivery for delivery in batch if delivery.body in unwanted])
        rig.assert_counts(ready=len(sent[::2]))
        rig.assert_same(bodies(listed(rig)), sent[::2])

    def test_removing_one_of_two_identical_messages_leaves_the_other(self, rig: Rig) -> None:
        twin = envelope()
        rig.send(twin, twin)
        with rig.transport.admin.scan(rig.queue) as scan:
            scan.remove(next(iter(scan))[:1])
        assert bodies(listed(rig)) == [twin]

    def test_a_scan_ends_while_new_messages_keep_arriving(self, rig: Rig) -> None:
        sent = rig.fill(20)
        seen: list[Delivery] = []
        with rig.transport.admin.scan(rig.queue) as scan:
            for batch in scan:
                seen += batch
                assert len(seen) <= len(sent)
                rig.fill(len(batch))
                scan.remove(batch)
        rig.assert_same(bodies(seen), sent)
        assert len(set(ids(listed(rig))) - set(ids(seen))) == len(sent)

    def test_purge_empties_one_queue_and_says_how_many_it_held(self, rig: Rig) -> None:
        dead = rig.dead_letters()
        rig.fill(25)
        spared = dead.fill(1)
        assert rig.transport.admin.purge(rig.queue) == 25
        assert bodies(listed(dead)) == spared
        later = rig.fill(1)
        assert bodies(rig.take(1)) == later
