import json
from types import SimpleNamespace

import pytest

from babelqueue import BabelQueue
from babelqueue.admin import browsing, failures
from babelqueue.admin.browsing import Cost
from babelqueue.admin.reading import UsesAttemptsError
from babelqueue.core.messages import Outgoing
from babelqueue.envelope.summary import Summary
from babelqueue.exceptions import ConfigurationError, MessageNotFoundError, UnsupportedError


def send(app, queue, *bodies):
    app.transport.send([Outgoing(queue, body, Summary()) for body in bodies])


def steps(function, *arguments, **options):
    found = [function(*arguments, **options)]
    while found[-1].cursor:
        found.append(function(*arguments, cursor=found[-1].cursor, **options))
    return found


def search(app, text, **options):
    return browsing.search(app, "orders", "ready", text, seconds=60, **options)


def ids_in(*listings):
    return [message.id for listing in listings for message in listing.messages]


def test_pages_cover_the_queue_once_and_the_last_has_no_cursor(app):
    ids = app.publish_many("urn:x", [{}] * 6)
    pages = steps(browsing.page, app, "orders", "ready", limit=3)
    assert [ids_in(page) for page in pages] == [ids[:3], ids[3:]]


def test_a_dead_letter_has_its_error_and_exact_bytes(app, fail):
    (message_id,) = fail("no stock")
    send(app, "orders", b"\xff not json")
    app.run(max_messages=1)
    failed, poison = browsing.page(app, "orders", "dead").messages
    assert (failed.id, failed.state, failed.error) == (message_id, "dead", "no stock")
    assert failed.is_readable and failed.failed_at >= failed.created_at and failed.attempts == 1
    assert (poison.body, poison.reason, poison.is_readable) == (b"\xff not json", "poison", False)
    assert browsing.get(app, "orders", poison.ref) == poison
    assert browsing.get(app, "orders", browsing.find(app, "orders", message_id).ref).id == failed.id


def test_a_search_resumes_where_its_time_ran_out(app):
    ids = app.publish_many("urn:x", [{"city": city} for city in ["Oslo", "Rome"] * 4])
    found = steps(browsing.search, app, "orders", "ready", "rOME", seconds=0)
    assert ids_in(*found) == ids[1::2]
    assert len(found) >= 8 and sum(step.looked_at for step in found) == 8


def test_the_wait_for_a_slow_broker_does_not_use_up_a_step(app, fail, monkeypatch):
    ids, now, page = fail("one", "two", "three"), [1.0], app.transport.browser.page

    def page_slowly(*arguments):
        now[0] += 1
        return page(*arguments)

    monkeypatch.setattr(app.transport.browser, "page", page_slowly)
    for module in (browsing, failures):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))
    assert ids_in(browsing.search(app, "orders", "dead", "urn:x", seconds=0.1)) == ids
    assert failures.count(app, "orders", seconds=0.1).total == 3


def test_a_search_can_leave_the_payload_out(app):
    in_urn, in_payload = app.publish("urn:secret", {}), app.publish("urn:x", {"a": "secret"})
    assert ids_in(search(app, "secret")) == [in_urn, in_payload]
    names = "urn", "id", "trace_id"
    assert ids_in(search(app, "secret", fields=names)) == [in_urn]
    assert ids_in(search(app, in_payload, fields=names)) == [in_payload]


def test_a_search_finds_text_that_another_producer_escaped(app):
    send(app, "orders", json.dumps({"path": 'a/Émile "B"'}).replace("/", r"\/").encode())
    for text in ('a/Émile "B"', "émile"):
        assert len(browsing.search(app, "orders", "ready", text).messages) == 1


def test_a_delayed_message_is_run_now_once(app):
    message_id = app.publish("urn:x", {}, delay=600)
    (delayed,) = browsing.page(app, "orders", "delayed").messages
    browsing.run_now(app, "orders", delayed.ref)
    assert ids_in(browsing.page(app, "orders", "ready")) == [message_id]
    with pytest.raises(MessageNotFoundError, match="no longer delayed"):
        browsing.run_now(app, "orders", delayed.ref)


@pytest.mark.parametrize("state", ["ready", "dead"])
def test_one_of_two_identical_messages_is_deleted_once(app, state):
    send(app, "orders.dlq" if state == "dead" else "orders", b"same", b"same")
    ref = browsing.page(app, "orders", state).messages[0].ref
    browsing.delete(app, "orders", ref)
    with pytest.raises(MessageNotFoundError):
        browsing.delete(app, "orders", ref)
    assert len(browsing.page(app, "orders", state).messages) == 1


@pytest.mark.parametrize(
    ("url", "ready", "delayed", "dead"),
    [
        ("memory://", Cost.FREE, Cost.FREE, Cost.FREE),
        ("kafka://127.0.0.1:1", Cost.SLOW, None, Cost.SLOW),
        ("amqp://127.0.0.1:1", Cost.HOLDS, None, Cost.HOLDS),
        ("sqs://us-east-1", Cost.USES_ATTEMPTS, None, Cost.HOLDS),
    ],
)
def test_the_cost_of_a_look_is_known_without_asking_the_broker(url, ready, delayed, dead):
    app = BabelQueue(url)
    costs = [browsing.cost_of_looking(app, state) for state in ("ready", "delayed", "dead")]
    assert costs == [ready, delayed, dead]
    if ready is Cost.USES_ATTEMPTS:
        with pytest.raises(UsesAttemptsError):
            browsing.page(app, "orders", "ready")
    if delayed is None:
        with pytest.raises(UnsupportedError, match="cannot list delayed"):
            browsing.page(app, "orders", "delayed")


def test_bad_input_is_refused(app):
    for call in (
        lambda: browsing.page(app, "orders", "gone"),
        lambda: browsing.page(app, "orders", "ready", cursor=f"READY~0~{2**70}~1~1"),
        lambda: browsing.page(app, "orders", "ready", cursor="LEASED~0~1~1~1"),
        lambda: browsing.search(app, "orders", "ready", " "),
        lambda: browsing.get(app, "orders", "<script>"),
    ):
        with pytest.raises(ConfigurationError):
            call()
