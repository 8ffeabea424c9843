"""`Transport.browser`: pages, and single messages by their refs."""

import time

import pytest

from babelqueue.core.features import Feature
from babelqueue.core.messages import Action, Settlement
from babelqueue.envelope.summary import summarize
from babelqueue.exceptions import ConfigurationError
from babelqueue.testing.contract.rig import Fixtures, Rig, bodies, envelope, needs
from babelqueue.transports.browser import Browser, Message


def _browser(rig: Rig) -> Browser:
    assert rig.transport.browser
    return rig.transport.browser


def _listed(rig: Rig, state: str, after: str | None = None) -> list[Message]:
    """Read two at a time, so that cursors are used."""
    page = _browser(rig).page(rig.queue, state, after, 2)
    assert len(page.messages) <= 2
    return page.messages + (_listed(rig, state, page.cursor) if page.cursor else [])


def _ids(rig: Rig, state: str, after: str | None = None) -> list[str]:
    # Not bodies, since a broker may count an attempt in the body of a reserved message.
    return [summarize(message.body).id for message in _listed(rig, state, after)]


def _ids_of(*sent: bytes) -> list[str]:
    return [summarize(body).id for body in sent]


def _delay(rig: Rig, *delays: float) -> list[bytes]:
    sent = [rig.outgoing(envelope(), delay=delay) for delay in delays]
    rig.transport.send(sent)
    return [message.body for message in sent]


class BrowsingTests(Fixtures):
    def test_there_is_a_browser_exactly_when_browsing_is_claimed(self, rig: Rig) -> None:
        assert (rig.transport.browser is not None) == (Feature.BROWSING in rig.traits.features)

    @needs(Feature.BROWSING)
    def test_every_state_is_paged_without_side_effects(self, rig: Rig) -> None:
        held, ready, delayed = bodies(rig.hold(3)), rig.fill(5), _delay(rig, 900, 300, 600, 600)
        assert [message.body for message in _listed(rig, "ready")] == ready
        assert sorted(_ids(rig, "in_flight")) == sorted(_ids_of(*held))
        assert all((it.leased_until or 0) > time.time() * 1000 for it in _listed(rig, "in_flight"))
        assert sorted(_ids(rig, "delayed")) == sorted(_ids_of(*delayed))
        waits = [(it.due_at or 0) / 1000 - time.time() for it in _listed(rig, "delayed")]
        assert waits == pytest.approx([300, 600, 600, 900], abs=30)
        assert rig.queue in _browser(rig).queues().names
        assert [(each.body, each.lapses) for each in rig.take(5)] == [(body, 0) for body in ready]

    @needs(Feature.BROWSING)
    def test_cursors_and_refs_hold_while_the_queue_drains(self, rig: Rig) -> None:
        sent, listed = rig.fill(7), _listed(rig, "ready")
        rig.ack(*rig.take(2))
        assert _ids(rig, "ready", listed[3].ref) == _ids_of(*sent[4:])
        assert _ids(rig, "ready", listed[0].ref) == _ids_of(*sent[2:])
        found = _browser(rig).get(rig.queue, listed[5].ref)
        assert found and found.body == sent[5]
        assert _browser(rig).get(rig.queue, listed[0].ref) is None
        assert _browser(rig).delete(rig.queue, listed[4].ref)
        assert _ids(rig, "ready", listed[4].ref) == _ids_of(*sent[5:])

    @needs(Feature.BROWSING)
    def test_a_ref_deletes_one_of_several_identical_messages(self, rig: Rig) -> None:
        rig.send(b"poison", b"poison", b"poison")
        assert _browser(rig).delete(rig.queue, _listed(rig, "ready")[1].ref)
        assert [message.body for message in _listed(rig, "ready")] == [b"poison"] * 2

    @needs(Feature.BROWSING)
    def test_a_message_in_any_state_is_found_and_deleted(self, rig: Rig) -> None:
        browser = _browser(rig)
        (held,), (ready,), (delayed,) = rig.hold(1), rig.fill(1), _delay(rig, 600)
        for state, body in {"in_flight": held.body, "ready": ready, "delayed": delayed}.items():
            found = browser.find(rig.queue, summarize(body).id)
            assert found and found.state == state
            assert browser.get(rig.queue, found.ref) == found
            assert browser.get(rig.queue + "-other", found.ref) is None
            assert browser.delete(rig.queue, found.ref)
            assert not browser.delete(rig.queue, found.ref)
            assert browser.find(rig.queue, summarize(body).id) is None
        rig.assert_stale(Settlement(Action.RELEASE, held))
        rig.assert_empty()

    @needs(Feature.BROWSING)
    def test_one_delay_is_ended(self, rig: Rig) -> None:
        browser, (_, chosen) = _browser(rig), _delay(rig, 300, 600)
        ref = _listed(rig, "delayed")[1].ref
        assert browser.end_delay(rig.queue, ref)
        assert not browser.end_delay(rig.queue, ref)
        assert _ids(rig, "ready") == _ids_of(chosen)
        assert rig.take_one().body == chosen
        rig.assert_counts(delayed=1, in_flight=1)

    @needs(Feature.BROWSING)
    def test_a_scan_of_some_refs_removes_only_those(self, rig: Rig) -> None:
        sent, listed = rig.fill(5), _listed(rig, "ready")
        with _browser(rig).scan_of(rig.queue, [listed[1].ref, listed[3].ref]) as scan:
            for batch in scan:
                assert bodies(batch) == [sent[1], sent[3]]
                scan.remove(batch)
        assert _ids(rig, "ready") == _ids_of(*sent[::2])

    @needs(Feature.BROWSING, Feature.EXPIRY)
    def test_a_message_past_its_ttl_is_listed_as_expired(self, rig: Rig) -> None:
        late, kept = [rig.enqueue(ttl=0.001).body for _ in range(3)], rig.fill(1)
        time.sleep(0.01)
        assert (_ids(rig, "ready"), _ids(rig, "expired")) == (_ids_of(*kept), _ids_of(*late))
        assert _browser(rig).delete(rig.queue, _listed(rig, "expired")[0].ref)
        rig.take_one()
        assert sorted(_ids(rig, "expired")) == sorted(_ids_of(*late[1:]))

    @needs(Feature.BROWSING)
    def test_a_malformed_ref_is_refused(self, rig: Rig) -> None:
        for ref in ("", "x", "~~~~", "\0", "9" * 5000):
            with pytest.raises(ConfigurationError):
                _browser(rig).get(rig.queue, ref)
            with pytest.raises(ConfigurationError):
                _browser(rig).page(rig.queue, "ready", ref, 1)
