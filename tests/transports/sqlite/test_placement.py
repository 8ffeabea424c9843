import contextlib
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from babelqueue import BabelQueue, QueueFull
from babelqueue.exceptions import ConfigurationError, DuplicateIdError, UnsupportedError
from tests.support import wait_until


def drain(app, queue=None):
    seen = []
    app.register("urn:x", lambda data: seen.append(data.get("n")), replace=True)
    app.run(queue, burst=True, timeout=0)
    return seen


def test_higher_priorities_run_first_and_equals_in_order(app):
    for n, priority in enumerate([0, 5, -1, 5, None, 2]):
        app.publish("urn:x", {"n": n}, priority=priority)
    assert drain(app) == [1, 3, 5, 0, 4, 2]


def test_an_expired_message_is_counted_and_never_handled(app):
    app.publish_many("urn:x", [{"n": "late"}] * 4500, ttl=0.01)
    late = app.publish("urn:x", {"n": "late"}, ttl=0.01, key="k")
    app.publish("urn:x", {"n": "behind it"}, ttl=600, key="k")
    wait_until(lambda: app.stats().expired == 4501)
    assert drain(app) == ["behind it"]
    assert (app.stats().expired, app.storage.inspect("default", late).state) == (4501, "expired")


def test_a_message_that_expires_while_it_waits_for_a_lane_is_not_handled(app):
    seen = []

    @app.handler("urn:x")
    def handle(data):
        seen.append(data["n"])
        if data["n"] == 300:
            time.sleep(max(expiry - time.time(), 0) + 0.01)

    app.publish_many("urn:x", ({"n": n} for n in range(301)))
    app.publish("urn:x", {"n": "late"}, ttl=0.15)
    expiry = time.time() + 0.15
    assert app.run(burst=True, timeout=0.05) == 301
    assert ("late" in seen, app.stats().expired) == (False, 1)


def test_a_dedupe_key_holds_while_its_message_waits_or_runs(app):
    first = app.publish("urn:x", {"n": 1}, dedupe_key="k")
    assert app.publish("urn:x", {"n": 2}, dedupe_key="k") == first
    assert app.publish("urn:x", {}, dedupe_key="k", queue="other") != first
    with app.receive() as message:
        assert app.publish("urn:x", {"n": 3}, dedupe_key="k") == first
        message.dead_letter("no")
    assert app.publish("urn:x", {"n": 4}, dedupe_key="k") != first
    assert drain(app) == [4]


def test_an_own_id_is_unique_within_its_queue(app):
    assert app.publish("urn:x", {"n": 1}, id="a") == app.publish(
        "urn:x", {"n": 2}, id="a", queue="b"
    )
    with pytest.raises(DuplicateIdError, match="'a'") as raised:
        app.publish("urn:x", {"n": "secret"}, id="a")
    assert "secret" not in str(raised.value)
    assert app.publish("urn:x", {"n": 3}, id="a", on_conflict="ignore") == "a"
    app.publish("urn:x", {"n": 4}, id="a", on_conflict="replace", queue="b")
    assert (drain(app), drain(app, "b")) == ([1], [4])


def test_two_dead_letters_may_share_an_own_id(app):
    for _ in range(2):
        app.publish("urn:x", {}, id="a", ttl=600)
        with app.receive() as message:
            message.dead_letter("no")
    assert [(m.id, m.expires_at) for m in app.storage.messages("default.dlq")] == [("a", None)] * 2


@pytest.mark.parametrize(
    "options",
    [{"priority": 1.5}, {"ttl": 0}, {"id": " "}, {"on_conflict": "ignore"}, {"timeout": 1}],
)
def test_a_wrong_option_is_named(app, options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        app.publish("urn:x", {}, **options)


def test_other_brokers_say_that_they_cannot(redis_url):
    app = BabelQueue(redis_url)
    for use in (
        lambda: app.publish("urn:x", {}, priority=1),
        lambda: app.storage,
        lambda: BabelQueue(redis_url, max_pending=1),
        app.transaction,
    ):
        with pytest.raises(UnsupportedError, match="embedded queue"):
            use()


def test_a_full_queue_raises_or_waits_for_room(url):
    app = BabelQueue(url, max_pending=2)
    app.publish_many("urn:x", [{}, {}])
    with app.receive(), pytest.raises(QueueFull, match="max_pending is 2"):
        app.publish("urn:x", {}, timeout=0)
    app.publish("urn:x", {}, timeout=0)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(app.publish_many, "urn:x", [{}] * 20)
        app.register("urn:x", lambda data: None)
        assert app.run(max_messages=22, timeout=30) == 22
    assert len(waiting.result()) == 20


def test_max_pending_is_exact_across_processes(app, url):
    program = """
import contextlib, sys
from babelqueue import BabelQueue, QueueFull
app = BabelQueue(sys.argv[1], max_pending=150)
for _ in range(100):
    with contextlib.suppress(QueueFull):
        app.publish("urn:x", {}, timeout=0)
"""
    processes = [subprocess.Popen([sys.executable, "-c", program, url]) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert app.stats().ready == 150


def test_threads_that_share_a_commit_each_get_their_own_outcome(app, url):
    start = threading.Barrier(8)

    def publish(_):
        start.wait()
        return [app.publish("urn:x", {}) for _ in range(50)]

    with ThreadPoolExecutor(8) as pool:
        ids = [each for some in pool.map(publish, range(8)) for each in some]
    assert sorted(m.id for m in app.storage.messages("default", limit=999)) == sorted(ids)


def test_a_replacement_that_is_a_repeat_deletes_nothing(app):
    app.publish("urn:x", {"n": "a"}, id="a")
    app.publish("urn:x", {"n": "b"}, id="b", dedupe_key="k")
    assert app.publish("urn:x", {}, id="a", on_conflict="replace", dedupe_key="k") == "b"
    assert app.publish("urn:x", {"n": "c"}, id="b", on_conflict="replace", dedupe_key="k") == "b"
    assert drain(app) == ["a", "c"]


def test_one_threads_conflict_does_not_fail_those_that_share_its_commit(app):
    def publish(number):
        with contextlib.suppress(DuplicateIdError):
            return app.publish("urn:x", {}, id=str(number // 2))

    with ThreadPoolExecutor(8) as pool:
        accepted = [each for each in pool.map(publish, range(400)) if each]
    assert sorted(map(int, accepted)) == list(range(200))
    assert app.stats().ready == 200
