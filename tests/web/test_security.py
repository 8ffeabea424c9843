import logging
import time

import pytest
from starlette.responses import RedirectResponse

from babelqueue import BabelQueue
from babelqueue.exceptions import ConfigurationError
from babelqueue.web import Access, Dashboard
from babelqueue.web.actions import ACTIONS
from babelqueue.web.pages import PAGES
from babelqueue.web.standalone import TokenDashboard
from babelqueue.worker.monitoring.history import HistoryWriter
from babelqueue.worker.monitoring.records import Totals
from tests.web.support import URN, Client, add_dead, serving

TOKEN = "a-token-of-enough-length"
WRITES = (*ACTIONS, "confirm")


@pytest.fixture
def alone(app):
    with serving(lambda port: TokenDashboard(app, TOKEN, port=port, hosts=["ops.test"])) as url:
        yield Client(url)


def test_alone_nothing_is_shown_or_done_without_the_token(alone, app):
    for wrong in ("", "token=", f"token={TOKEN[:-1]}", f"token={TOKEN}x", "token=%C3%A9%00"):
        assert alone.send("GET", f"?{wrong}").status == 401
    for path in (*PAGES, *WRITES, "static/../", "nowhere"):
        for response in alone.send("GET", path), alone.post(path, queue="orders"):
            assert response.status == 401
            assert "orders" not in response.html and "memory" not in response.html
    assert alone.send("POST", "static/dashboard.js").status == 403
    assert not app.paused_queues()


def test_the_token_is_exchanged_for_a_cookie_and_leaves_the_address(alone):
    response = alone.send("GET", f"queue?name=orders&token={TOKEN}")
    assert response.headers["location"] == "./queue?name=orders"
    cookie = response.headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and TOKEN not in cookie
    page = alone.get("queue?name=orders")
    assert page.status == 200 and TOKEN not in page.html


def test_another_host_name_is_refused_even_with_the_token(alone):
    def status(host):
        return alone.send("GET", f"?token={TOKEN}", headers={"Host": host}).status

    for host in ("evil.test", "localhost.evil.test", "evil.test:80@localhost", "127.0.0.1.test:80"):
        assert status(host) == 400
    assert [status(host) for host in ("localhost:1", "[::1]:2", "OPS.test")] == [303] * 3


@pytest.mark.parametrize("authorize", [None, True, "staff"])
def test_a_mount_refuses_to_start_without_an_authorize_function(app, authorize):
    with pytest.raises(ConfigurationError, match="needs authorize="):
        Dashboard(app, authorize=authorize)


@pytest.mark.parametrize(("answer", "status"), [(None, 403), (False, 403), (True, 500), ("x", 500)])
def test_only_an_access_lets_a_request_in(mount, app, answer, status):
    async def authorize(request):
        return answer

    client = mount(authorize=authorize)
    client.cookies["babelqueue_csrf"] = "0" * 32
    assert {client.send("GET", path).status for path in PAGES} == {status}
    assert client.post("pause?queue=orders").status == status
    assert not app.paused_queues()


def test_authorize_can_send_the_reader_to_a_login_page(mount):
    client = mount(authorize=lambda request: RedirectResponse("/login"))
    assert client.send("GET", "").headers["location"] == "/login"


def test_read_only_access_sees_no_button_and_every_action_refuses_it(mount, client, app):
    add_dead(app, "no")
    reader = mount(authorize=lambda request: Access("bob", read_only=True))
    for path in ("", "failures", "queue?name=orders&state=dead"):
        assert "<button formaction" not in (page := reader.get(path)).html
        assert not any(map(page.addresses, WRITES))
    (confirmation,) = client.act("delete-dead?all=1").addresses("confirm")
    for address in (*(f"{it}?queue=orders&all=1" for it in WRITES), confirmation):
        assert "read-only" in (refusal := reader.post(address)).text and refusal.status == 403
    assert app.stats().dead == 1 and not app.paused_queues()


def test_every_action_refuses_a_get_and_a_forged_post(client, app):
    for action in WRITES:
        address = f"{action}?queue=orders&all=1"
        assert client.send("GET", address).status == client.send("PUT", address).status == 405
        for forged in (
            client.post(address, csrf=""),
            client.post(address, csrf="0" * 32),
            client.post(address, {"Cookie": ""}),
            client.post(address, {"Sec-Fetch-Site": "same-site"}),
            client.post(address, {"Origin": "http://127.0.0.1:1"}),
            client.post(address, {"Origin": "null"}),
        ):
            assert forged.status == 403
    assert not app.paused_queues()
    client.post("pause?queue=orders", {"Origin": client.base.removesuffix("/ops/q/")})
    assert "Paused" in client.get().text


def test_an_action_is_logged_with_its_user_on_one_line(mount, caplog):
    client = mount(authorize=lambda request: Access("ada\nroot"))
    with caplog.at_level(logging.WARNING):
        client.act("pause?queue=orders")
    started, finished = [it for it in caplog.records if it.name == "babelqueue.web.audit"]
    assert started.getMessage() == r"'ada\nroot' started 'Pause a queue', queue 'orders'"
    assert (finished.user, finished.action) == ("ada\nroot", "pause")


def test_no_redirect_leaves_the_dashboard(client, alone):
    for back in ("//evil.test", "https://evil.test", ".//evil.test", "./\\evil.test", "./../x"):
        assert client.post("pause?queue=orders", back=back).headers["location"][:3] in ("./", "./o")
    assert alone.send("GET", f"{alone.base}/evil.test?token={TOKEN}").headers["location"] == "/"


def test_every_response_forbids_inline_code_and_frames(client, alone):
    responses = [client.send("GET", it) for it in (*PAGES, "nowhere", "static/dashboard.js")]
    for response in (*responses, alone.send("GET", ""), client.post("pause?queue=orders")):
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy and response.headers["x-content-type-options"] == "nosniff"


def test_malformed_and_oversized_requests_get_a_clear_refusal(client):
    for address in (
        "queue",
        "queue?name=%00",
        "queue?name=%FF",
        "queue?name=orders&state=x",
        "queue?name=orders&after=%ED%B2%80",
        "message?queue=orders&ref=live~1e999",
        "operation?id=x",
        "failures?depth=999999999",
        "?span=year",
        "?" + "a=1&" * 400,
    ):
        assert client.get(address).status == 400, address
    assert client.post("pause", queue="x" * 270_000).status == 413


def test_a_dashboard_for_some_queues_neither_shows_nor_changes_others(mount, app):
    add_dead(app, "of payroll", queue="payroll")
    client = mount(queues=["orders"])
    assert "payroll" not in client.get().text + client.get("failures").text
    for address in ("queue?name=payroll", "failures?queue=payroll", "message?queue=payroll&id=1"):
        assert client.get(address).status == 404
    assert "does not show that queue" in client.act("pause?queue=payroll").text
    assert "No message matches" in client.act("delete-dead?all=1").text
    assert not app.paused_queues()


def test_a_ref_from_a_queue_that_is_not_shown_reaches_nothing(mount, client, app):
    app.publish(URN, {"pay": "secret"}, queue="payroll")
    add_dead(app, "secret", queue="payroll")
    limited = mount(queues=["orders"])
    for state, action in (("ready", "delete"), ("dead", "delete-dead")):
        (address,) = client.get(f"queue?name=payroll&state={state}").addresses("message")
        query = address.partition("?")[2].replace("payroll", "orders")
        assert "secret" not in limited.get(f"message?{query}").html
        for confirmation in limited.act(f"{action}?{query}").addresses("confirm"):
            limited.act(confirmation)
    assert (app.stats("payroll").ready, app.stats("payroll").dead) == (1, 1)


@pytest.mark.parametrize("can_browse", [True, False])
def test_a_shared_dead_letter_queue_shows_only_the_dashboards_own_queues(mount, can_browse):
    with BabelQueue("memory://", queue="orders", dead_letter_queue="failed") as app:
        add_dead(app, "salary too low", queue="payroll")
        app.transport.publish("failed", "a salary from anywhere")
        add_dead(app, "out of stock")
        if not can_browse:
            app.transport.browser = None
        everything, limited = mount(app), mount(app, queues=["orders"])

        def look(client, address):
            return client.get(address) if can_browse else client.post(address)

        for address in ("failures", "queue?name=orders&state=dead"):
            text = look(limited, address).text
            assert "out of stock" in text and "salary" not in text
        for address in look(everything, "queue?name=orders&state=dead").addresses("message")[:2]:
            assert "salary" in look(everything, address).text
            assert "salary" not in look(limited, address).text
            for confirmation in limited.act(address.replace("message", "delete-dead")).addresses(
                "confirm"
            ):
                limited.act(confirmation)
        assert "Deleted 1 dead letter." in limited.confirm(limited.act("delete-dead?all=1")).text
        assert app.stats().dead == 2


def test_a_dashboard_for_some_queues_has_only_their_batches_and_charts(mount, app):
    batches = {}
    for queue in ("orders", "payroll"):
        app.register(f"urn:{queue}:run", lambda data: None, queue=queue)
        with app.batch() as batches[queue]:
            batches[queue].add(f"urn:{queue}:run", {}, delay=3600)
        history = HistoryWriter()
        history.add(queue, {f"urn:{queue}:run": Totals(handled=1)}, time.time())
        history.write(app.features.state("a test"), time.time(), [])
    limited = mount(queues=["orders"])
    text = limited.get().text + limited.get("batches").text
    assert "urn:orders:run" in text and batches["orders"].id in text
    assert "payroll" not in text and batches["payroll"].id not in text
    assert "no such batch" in limited.act(f"cancel-batch?id={batches['payroll'].id}").text


@pytest.mark.parametrize(
    ("hide_payloads", "error"), [(True, "no user {}"), (False, "no login with password={}")]
)
def test_what_an_error_hides_cannot_be_guessed_from_its_group(mount, app, hide_payloads, error):
    for secret in ("ada", "bob"):
        add_dead(app, error.format(secret))
    assert "2 dead letters, in 1 group" in mount(hide_payloads=hide_payloads).get("failures").text


def test_a_masked_password_cannot_be_found_by_a_search(client, app):
    add_dead(app, "no login with password=swordfish")
    for field in ("q", "error"):
        listing = f"queue?name=orders&state=dead&{field}="
        assert client.get(listing + "no%20login").addresses("message")
        assert not client.get(listing + "swordf").addresses("message")


def test_the_audit_log_names_each_message_that_was_changed(client, app, caplog):
    add_dead(app, "redrive me", id="dead-1")
    add_dead(app, "delete me", id="dead-2")
    client.confirm(client.act("redrive?all=1&error=redrive"))
    client.confirm(client.act("delete-dead?all=1"))
    (address,) = client.get("queue?name=orders").addresses("message")
    client.confirm(client.act(address.replace("message", "delete")))
    ends = [it.message for it in caplog.records if "' finished " in it.message]
    assert [it.partition("; ids ")[2] for it in ends] == ["['dead-1']", "['dead-2']", "['dead-1']"]
