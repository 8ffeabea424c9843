import os

import pytest
from msgspec.structs import asdict

from babelqueue import BabelQueue
from babelqueue.exceptions import MessageNotFoundError
from tests.support import wait_until


def test_messages_are_listed_by_state_and_paged(url):
    app = BabelQueue(f"{url}&keep_finished=600")
    finished, held, *ready = app.publish_many("urn:x", [{}] * 7)
    delayed = app.publish("urn:x", {}, delay=600)
    with app.receive():
        pass
    with app.receive():
        for state, ids in {
            "finished": [finished],
            "in_flight": [held],
            "delayed": [delayed],
        }.items():
            assert [message.id for message in app.storage.messages("default", state)] == ids
        first = app.storage.messages("default", "ready", limit=3)
        rest = app.storage.messages("default", "ready", after=first[-1].position)
        assert [message.id for message in first + rest] == ready
        stats = app.stats()
        assert (stats.ready, stats.delayed, stats.in_flight) == (5, 1, 1)
        assert 0 < stats.oldest_age < 600


def test_a_message_keeps_its_last_error_and_names_its_holder(app):
    message_id = app.publish("urn:x", {"secret": 1})
    with pytest.raises(OSError), app.receive():
        raise OSError("no route")
    with app.receive() as message:
        held = app.storage.inspect("default", message_id)
        message.release(delay=600)
    assert (held.state, held.attempts, held.last_error) == ("in_flight", 1, "no route")
    assert held.holder.endswith(f":{os.getpid()}")
    waiting = app.storage.inspect("default", message_id)
    assert (waiting.state, waiting.holder, waiting.last_error) == ("delayed", None, "no route")
    assert "secret" not in repr(waiting)


def test_deleting_frees_the_key_and_an_unknown_id_is_an_error(app):
    first = app.publish("urn:x", {}, key="k", delay=600)
    second = app.publish("urn:x", {"mentions": first}, key="k")
    app.storage.delete("default", first)
    with pytest.raises(MessageNotFoundError):
        app.storage.delete("default", first)
    assert second in app.transport.pop("default", 0).body


def test_workers_are_listed_until_they_close_or_go_quiet(app, url):
    quiet = BabelQueue(f"{url}&retry_after=0.05")
    quiet.transport.pop("a", 0)
    app.transport.pop("b", 0)
    wait_until(
        lambda: [(w.queue, w.alive) for w in app.storage.workers()] == [("a", False), ("b", True)]
    )
    app.close()
    assert [worker.queue for worker in app.storage.workers()] == ["a"]


def test_maintain_does_what_its_dry_run_said_and_keeps_dead_letters_by_default(url):
    app = BabelQueue(f"{url}&keep_finished=0.01")
    app.publish_many("urn:x", [{}] * 2)
    with app.receive() as first, app.receive():
        first.dead_letter("no")
    app.publish("urn:x", {}, queue="abandoned")
    BabelQueue(f"{url}&retry_after=0.01").transport.pop("abandoned", 0)
    with app.transaction():
        app.publish_many("urn:x", [{"text": "x" * 2000}] * 3000, ttl=0.01)
    wait_until(lambda: app.stats().expired == 3000)

    def maintain(**options):
        report = asdict(app.storage.maintain(**options))
        return {name: count for name, count in report.items() if count and name != "freed_bytes"}

    expected = {"reclaimed": 1, "expired": 3000, "removed_finished": 1, "removed_workers": 1}
    assert maintain(dry_run=True) == maintain() == expected
    assert (app.stats().dead, app.stats("abandoned").ready) == (1, 1)
    retention = {"keep_dead": 0, "keep_expired": 0}
    expected = {"removed_expired": 3000, "removed_dead": 1}
    assert maintain(dry_run=True, **retention) == maintain(**retention) == expected
    assert maintain(**retention) == {}
