import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from babelqueue import BabelQueue, current_job
from babelqueue.core.messages import REASON_HEADER
from babelqueue.gdpr import AesGcmCipher, EncryptedFields
from babelqueue.web import cache
from babelqueue.web.formatting import json_tokens
from babelqueue.web.pages import queue as queue_page
from tests.servers.proxy import Proxy
from tests.support import FRAGILE_DATA, wait_until
from tests.web.support import URN, add_dead, envelope


def first_message(client, state="ready"):
    return client.get(client.get(f"queue?name=orders&state={state}").addresses("message")[0])


def test_a_payload_is_shown_with_its_numbers_as_written(client, app):
    app.transport.publish("orders", envelope("one", FRAGILE_DATA.decode()))
    text = first_message(client).text
    assert '"id": 9007199254740993, "rate": 0.1234567890123456789, "price": 10.0,' in text
    assert r'"list": [], "object": {}, "cut": "\udc80", "path": "a\/b"' in text


def test_indenting_json_changes_only_its_spacing():
    value = {"a": [1, {"b": '},"\\ :['}, []], "": None}
    indented = "".join(token for _, token in json_tokens(json.dumps(value)))
    assert indented == json.dumps(value, indent=2)


def test_poison_is_shown_as_it_arrived(client, app):
    app.register(URN, print)
    app.transport.publish("orders", "order = <7>")
    app.run(max_messages=1, handle_signals=False)
    page = first_message(client, "dead")
    assert "as it arrived order = <7>" in page.text
    assert not page.addresses("redrive")


def test_paging_reaches_each_message_once(client, app):
    ids = app.publish_many(URN, [{}] * 60)
    seen, addresses = [], ["queue?name=orders"]
    while addresses:
        page = client.get(addresses[0])
        seen += [address.rpartition("=")[2] for address in page.addresses("message")]
        addresses = [it for it in page.addresses("queue") if "after=" in it]
    assert seen == ids


def test_a_search_goes_on_in_steps_and_stops_at_its_bound(client, app, monkeypatch):
    monkeypatch.setattr("babelqueue.web.context.STEP_SECONDS", 0)
    monkeypatch.setattr(queue_page, "MAX_SEARCHED", 10)
    ids = app.publish_many(URN, [{"word": "needle" if n in (3, 14) else "hay"} for n in range(16)])
    assert "and searching…" in client.send("GET", "queue?name=orders&q=needle").text
    page = client.get("queue?name=orders&q=needle")
    assert "1 found in 10 messages" in page.text and ids[3] in page.text
    (onwards,) = [it for it in page.addresses("queue") if "after=" in it]
    assert ids[14] in client.get(onwards).text


def test_failures_of_all_queues_are_grouped_and_each_group_lists_its_own(client, app):
    add_dead(app, "card #N expired", 3)
    add_dead(app, "no stock", 2, queue="stock")
    add_dead(app, "timed out")
    page = client.get("failures")
    assert "6 dead letters, in 3 groups" in page.text and "card # expired" in page.text
    assert len(client.get(page.addresses("queue")[0]).addresses("message")) == 3
    assert "2 dead letters, in 1 group " in client.get("failures?error=STOCK").text


def test_dead_letters_are_found_where_their_workers_put_them(mount, tmp_path):
    url = f"sqlite:///{tmp_path}/q.db"
    with (
        BabelQueue(url, dead_letter_queue="failed", max_attempts=1) as shop,
        BabelQueue(url) as app,
    ):
        shop.register(URN, lambda data: 1 / 0)
        shop.publish(URN, {})
        shop.run(max_messages=1, handle_signals=False)
        client = mount(app)
        assert "ZeroDivisionError" in client.get("failures").text
        assert "Redrove 1 " in client.confirm(client.act("redrive?all=1")).text


def test_hidden_payloads_are_neither_shown_nor_searched(mount, app):
    client = mount(hide_payloads=True)
    app.transport.publish("orders", envelope("one", '{"iban":"DE4450"}'))
    app.transport.publish("orders", '{"iban":"DE4450"')
    add_dead(app, "no", data='{"iban":"DE4450"}')
    for state in ("ready", "dead"):
        listing = client.get(f"queue?name=orders&state={state}")
        pages = [listing, *map(client.get, listing.addresses("message"))]
        assert len(pages) > 1 and not any("DE44" in page.html for page in pages)
        assert not client.get(f"queue?name=orders&state={state}&q=DE44").addresses("message")
    assert client.get("queue?name=orders&q=DE44&in=payload").status == 400
    assert client.get("queue?name=orders&q=one").addresses("message")


def test_an_app_that_holds_the_key_shows_nothing_decrypted(mount):
    schema = {"properties": {"email": {"type": "string", "x-gdpr-sensitive": True}}}
    fields = EncryptedFields({URN: schema}, AesGcmCipher(os.urandom(32)))
    with BabelQueue("memory://", queue="orders", schemas=fields, max_attempts=1) as app:

        @app.job(URN, track=True)
        def greet(data):
            current_job().progress(1, 2, data["email"])
            raise ValueError(data["email"])

        handle = greet.enqueue(fields.encrypted(URN, {"email": "ada@example.com"}))
        app.run(max_messages=1, handle_signals=False)
        assert handle.status().progress.message == "ada@example.com"
        page = first_message(client := mount(app), "dead")
        assert "(encrypted)" in page.text
        assert "ada@" not in page.html + client.get("failures").html


def test_passwords_in_errors_and_headers_are_masked(client, app):
    leak = "cannot reach redis://shop:hunter2@db/0?password=hunter2"
    add_dead(app, leak, traceback=leak)
    app.publish(URN, {}, headers={"Authorization": "Bearer hunter2"})
    failures = client.get("failures")
    assert "redis://shop:***@db" in failures.text
    for page in failures, first_message(client, "dead"), first_message(client):
        assert "hunter2" not in page.html


@pytest.mark.parametrize("leak", ["{'password': 'a hunter'}", 'password="a hunter" host=db'])
def test_a_quoted_password_in_an_error_is_masked(client, app, leak):
    add_dead(app, f"cannot connect with {leak}")
    assert "hunter" not in client.get("failures").html + first_message(client, "dead").html


def test_ten_tabs_cost_the_broker_what_one_does(client, app, monkeypatch):
    count, counted, all_asked = app.transport.admin.count, [], threading.Event()

    def slow_count(self, queue):
        counted.append(queue)
        all_asked.wait(30)
        return count(queue)

    monkeypatch.setattr(type(app.transport.admin), "count", slow_count)
    monkeypatch.setattr(cache, "_REPEAT_STUCK_READ_AFTER", 60)
    monkeypatch.setattr(cache, "_FILL_IN_WITHIN", 60)
    monkeypatch.setattr(cache.Read, "allowance", 60)
    with ThreadPoolExecutor(10) as tabs:
        pages = list(tabs.map(lambda _: client.send("GET", ""), range(10)))
    all_asked.set()
    assert all("Counting…" in page.text and "Healthy" not in page.text for page in pages)
    assert client.get().status == 200
    assert {client.send("GET", "").status for _ in range(3)} == {200}
    assert counted == ["orders", "orders.dlq"]


@pytest.mark.parametrize("silent", ["broker", "store"])
def test_a_silent_server_gives_a_clear_page_that_recovers(mount, redis_url, queue, silent):
    with Proxy(redis_url) as proxy:
        url = proxy.url.replace("//", "//default:hunter2@")
        broker, state = (url, None) if silent == "broker" else ("memory://", url)
        with BabelQueue(broker, state=state, queue=queue) as app:
            client = mount(app, queues=[queue])
            proxy.silence()
            page = client.send("GET", "")
            assert page.status == 503 and "cannot be read" in page.text
            assert "data-refresh" in page.html and "hunter2" not in page.html
            proxy.restore()
            proxy.cut()
            wait_until(lambda: "Handled" in client.get().text)


def test_hidden_payloads_do_not_show_through_errors(mount):
    with BabelQueue("memory://", queue="orders", max_attempts=1) as app:

        @app.job(URN, track=True)
        def charge(data):
            float(data["iban"])

        charge.enqueue({"iban": "DE4450"})
        app.run(max_messages=1, handle_signals=False)
        noted = {REASON_HEADER: "DE4450 is no number"}
        app.publish(URN, {}, queue="orders.dlq", headers=noted)
        assert "DE4450" in first_message(mount(app), "dead").text
        client = mount(app, hide_payloads=True)
        listing, failures = client.get("queue?name=orders&state=dead"), client.get("failures")
        first, second = map(client.get, listing.addresses("message"))
        assert all("ValueError" in page.text for page in (listing, failures, first))
        assert not any("DE44" in page.html for page in (listing, failures, first, second))
        for address in ("failures?error=DE44", "queue?name=orders&state=dead&error=DE44"):
            assert client.get(address).status == 400
        assert "cannot be searched" in client.act("delete-dead?all=1&error=DE44").text


@pytest.mark.parametrize(
    "error",
    [
        f"{'x' * 124} redis://shop:hunter-of-some-length@db",
        "postgres://shop@server:hunter@db",
        f"postgres://shop:hunter{'x' * 900}@db",
    ],
    ids=["cut short in its group", "user with an at sign", "long"],
)
def test_an_unusual_password_in_a_url_is_masked(client, app, error):
    add_dead(app, error)
    for page in client.get("failures"), first_message(client, "dead"):
        assert ":***" in page.text and "hunter" not in page.html
