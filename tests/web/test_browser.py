"""Every page and action in Chromium, with hostile text in every field."""

import json
import threading
from contextlib import ExitStack
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from babelqueue import BabelQueue, current_job
from babelqueue.admin.schedules import list_schedules
from babelqueue.exceptions import JobCancelled, TransportError
from babelqueue.web.standalone import TokenDashboard
from tests.support import wait_until
from tests.web.support import (
    HOSTILE,
    PRINTABLE_HOSTILE,
    URN,
    add_dead,
    envelope,
    serving,
    working,
)

QUEUE = PRINTABLE_HOSTILE
QUEUE_PAGE = f"queue?{urlencode({'name': QUEUE})}"
SPELT_OUT = r"<script>alert(1)</script>\x00\r\x1b\u202e\udc80"
TOKEN = "a-token-of-enough-length"


@pytest.fixture(scope="module")
def browser(server_url):
    address = server_url("chromium")
    # Playwright runs an event loop on this thread, so it must end before other modules' tests.
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        yield playwright.chromium.connect_over_cdp(address)


@pytest.fixture
def app():
    with BabelQueue("memory://", queue=QUEUE) as app:
        yield app


@pytest.fixture
def page(browser, app):
    """Signed in. The test fails if any script ran, broke or was blocked, or if markup got in."""
    with ExitStack() as stack:
        url = stack.enter_context(serving(lambda port: TokenDashboard(app, TOKEN, port=port)))
        page = stack.enter_context(browser.new_context(base_url=url)).new_page()
        problems = []
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "503" in line.text or problems.append(line.text))
        page.on("request", lambda it: it.url.startswith(url) or problems.append(it.url))
        page.goto(f"?token={TOKEN}")
        assert page.url == url
        yield page
        assert not problems


def press(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name).first.click()


def follow(page, selector):
    with page.expect_navigation():
        page.locator(selector).first.click()


def shows(page, text):
    expect(page.locator("body")).to_contain_text(text)
    assert page.locator("main img, main script").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_hostile_messages_stay_text_on_a_phone_and_can_be_redriven_and_deleted(page, app):
    page.set_viewport_size({"width": 360, "height": 700})
    hostile = {"urn": HOSTILE, "trace_id": HOSTILE, "data": json.dumps({HOSTILE: "x" * 200_000})}
    add_dead(app, HOSTILE, traceback=HOSTILE * 500, id=HOSTILE, **hostile)
    add_dead(app, "card #N expired", 3, id=PRINTABLE_HOSTILE)
    add_dead(app, "y" * 50_000, id="z" * 50_000, urn="u" * 50_000)
    page.goto("")
    shows(page, QUEUE[:50])
    follow(page, "nav >> text=Failures")
    shows(page, r"<script>alert(1)</script>\x00")
    for group, text in (("yyyy", "zzzz"), ("onerror", SPELT_OUT)):
        page.goto("failures")
        follow(page, f"td.name a:has-text('{group}')")
        follow(page, "td.name a")
        shows(page, text)
        shows(page, "Why it failed")
    press(page, "Delete")
    press(page, "Delete 1 dead letter")
    shows(page, "Deleted 1 dead letter.")

    page.goto("failures")
    follow(page, "tr:has-text('card') >> text=Redrive")
    shows(page, "Redrive 3 dead letters?")
    press(page, "Redrive 3")
    shows(page, "Redrove 3 dead letters.")
    press(page, "Delete all")
    follow(page, "text=No, go back")
    assert app.stats().dead == 1
    press(page, "Delete all")
    press(page, "Delete 1")
    shows(page, "No dead letters")
    assert (app.stats().ready, app.stats().dead) == (3, 0)


def test_a_queue_is_paused_searched_by_keyboard_and_its_messages_run_or_deleted(page, app):
    app.publish(URN, {"note": PRINTABLE_HOSTILE}, delay=600, headers={"x<b>": PRINTABLE_HOSTILE})
    app.publish_many(URN, [{}, {}], delay=600)
    press(page, "Pause")
    assert app.paused_queues() == {QUEUE}
    follow(page, "td.name a")
    press(page, "Resume")
    assert not app.paused_queues()

    follow(page, ".tabs >> text=Delayed")
    page.keyboard.press("/")
    page.keyboard.insert_text("note")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    shows(page, "1 found in 3 messages")
    page.get_by_label("Select all").check()
    press(page, "Run now")
    shows(page, "Ended the delay of 1 message.")
    page.goto(f"{QUEUE_PAGE}&state=delayed")
    page.get_by_label("Select all").check()
    press(page, "Delete")
    press(page, "Delete 2 messages")
    shows(page, "No delayed messages")
    follow(page, ".tabs >> text=Ready")
    follow(page, "td.name a")
    shows(page, f"x<b>{PRINTABLE_HOSTILE}")


def test_a_running_job_a_batch_and_a_schedule_are_shown_and_controlled(page, app):
    has_ended = threading.Event()

    @app.job("urn:<img>:\"'", track=True)
    def export(data):
        current_job().progress(3, 10, HOSTILE[:-1])
        while not (current_job().is_cancelled or has_ended.wait(0.05)):
            pass
        raise JobCancelled

    app.schedule("../<img>\"'", export, cron="0 0 1 1 *")
    handle = export.enqueue({})
    with app.batch() as batch:
        batch.add(export, {}, delay=600)
    with working(app), ExitStack() as stack:
        stack.callback(has_ended.set)
        follow(page, "nav >> text=Batches")
        press(page, "Cancel")
        press(page, "Cancel a batch with 1 unfinished job")
        shows(page, "Cancelled the batch.")
        assert batch.status().is_cancelled

        page.goto("workers")
        shows(page, "1 of 1 busy")
        follow(page, "td.name a")
        shows(page, "3 of 10")
        press(page, "Cancel job")
        press(page, "Cancel 1 job")
        wait_until(lambda: handle.status().state == "cancelled")

        page.goto("schedules")
        shows(page, "../<img>\"'")
        press(page, "Run now")
        shows(page, "Published a run")
        assert list_schedules(app)[0].last_id


def test_a_refresh_keeps_ticks_focus_typing_and_scroll_and_outlives_an_outage(
    page, app, monkeypatch
):
    for n in range(20):
        app.transport.publish(QUEUE, envelope(f"id-{n}"))
    page.goto(QUEUE_PAGE)
    page.get_by_label("Search text").fill("half typed")
    (box := page.get_by_label("Select id-15")).check()
    scrolled = page.evaluate("scrollY")
    with app.receive():
        pass
    expect(page.locator(".tabs").first).to_contain_text("Ready 19")
    expect(box).to_be_checked()
    expect(box).to_be_focused()
    expect(page.get_by_label("Search text")).to_have_value("half typed")
    assert page.evaluate("scrollY") == scrolled > 0

    def refuse(self, queue):
        raise TransportError("the broker went away")

    with monkeypatch.context() as patch:
        patch.setattr(type(app.transport.admin), "count", refuse)
        shows(page, "the broker went away")
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(box).to_be_checked()
    box.uncheck()
    expect(page.get_by_label("Select id-0")).to_have_count(0)
