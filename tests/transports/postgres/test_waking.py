"""How an idle worker learns of work, with and without notifications."""

import re
import time

import pytest

from babelqueue.transports.postgres.bookmarks import Bookmarks
from babelqueue.transports.postgres.notifications import Notifications
from babelqueue.transports.postgres.watcher import Watcher
from tests.support import wait_until

NEVER_POLL = "&poll_interval=3600"


def wait_until_idle(backends):
    wait_until(lambda: any(re.search("queues_with|SET seen_at", q) for q in backends().values()))
    wait_until(lambda: any(".claim(" in query for query in backends().values()))
    time.sleep(0.1)  # The claims that follow its first empty one.


@pytest.mark.parametrize("options", [{}, {"key": "k"}, {"delay": 0.05}, {"id": "own"}])
def test_a_notification_wakes_a_worker_that_does_not_poll(
    app, url, start_worker, backends, options
):
    handled = start_worker(url + NEVER_POLL)
    wait_until_idle(backends)
    app.publish("urn:x", {"n": 1}, **options)
    wait_until(lambda: handled == [1])


def test_a_release_wakes_another_worker(app, url, start_worker, backends):
    app.publish("urn:x", {"n": 1})
    with app.receive() as message:
        handled = start_worker(url + NEVER_POLL)
        wait_until_idle(backends)
        message.release()
    wait_until(lambda: handled == [1])


@pytest.mark.parametrize("options", [{}, {"key": "k"}, {"delay": 0.05}])
def test_a_lost_notification_only_delays_a_message(
    app, url, start_worker, backends, monkeypatch, options
):
    monkeypatch.setattr(Notifications, "payload", lambda self, queue: None)
    handled = start_worker(url)
    wait_until_idle(backends)
    app.publish("urn:x", {"n": 1}, **options)
    wait_until(lambda: handled == [1])


def test_a_queue_that_is_slow_to_search_is_polled_from_its_bookmarks(
    app, url, start_worker, backends, monkeypatch
):
    """As under an old snapshot, when the watcher could afford only a rare poll."""
    note_sweep = Bookmarks.note_sweep
    monkeypatch.setattr(Bookmarks, "note_sweep", lambda self, seconds: note_sweep(self, 1000))
    monkeypatch.setattr(Watcher, "_poll", lambda *arguments: 1000)
    monkeypatch.setattr(Notifications, "payload", lambda self, queue: None)
    handled = start_worker(url)
    wait_until_idle(backends)
    app.publish("urn:x", {"n": 1})
    wait_until(lambda: handled == [1])


def test_publishes_in_quick_succession_share_notifications(app, admin, schema):
    app.stats()
    admin.execute(f"LISTEN {schema}")
    ids = [app.publish("urn:x", {}, headers={"n": str(n)}) for n in range(300)]
    assert 0 < len(list(admin.notifies(timeout=0.1))) < 300
    stored = app.storage.messages("default", "ready", limit=300)
    assert [(each.id, int(each.headers["n"])) for each in stored] == list(
        zip(ids, range(300), strict=True)
    )
    held = app.transport.open("default").reserve(300, 0)
    assert [each.body for each in held] == [each.body for each in stored]


def test_a_consumer_that_never_waits_keeps_its_heartbeat(url, open_app):
    app = open_app(f"{url}&retry_after=0.3")
    app.publish("urn:x", {})
    with app.receive(timeout=0):
        (first,) = app.storage.workers()
        wait_until(lambda: app.storage.workers()[0].seen_at > first.seen_at + 0.3)
