from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from babelqueue import BabelQueue, Router, current_job
from babelqueue.exceptions import ConfigurationError, InvalidPayloadError
from babelqueue.testing import ScheduleClock, drain, record

NOON = datetime(2027, 6, 1, 12, tzinfo=UTC)


@pytest.fixture
def app():
    with BabelQueue("memory://") as app:
        yield app


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "either cron= or every="),
        ({"cron": "* * * * *", "every": 5}, "either cron= or every="),
        ({"cron": "61 * * * *"}, "not a cron expression.*bad minute"),
        ({"cron": "nightly"}, "not a cron expression"),
        ({"cron": "0 0 30 2 *"}, "not a cron expression"),
        ({"cron": "* * */20 * 1L"}, "matches no time"),
        ({"cron": 5}, "cron must be text"),
        ({"cron": "* * * * *", "tz": "Europe/Berln"}, "not a time zone"),
        ({"cron": "* * * * *", "tz": "Europe"}, "not a time zone"),
        ({"cron": "* * * * *", "tz": ""}, "not a time zone"),
        ({"every": 5, "tz": "UTC"}, "tz applies to cron"),
        ({"every": 0}, "every must be"),
        ({"every": float("nan")}, "every must be"),
        ({"every": 5, "missed": "some"}, "missed must be one of"),
        ({"every": 5, "max_missed": 5}, "applies only"),
        ({"every": 5, "missed": "all", "max_missed": 10**6}, "at most 1,000"),
        ({"every": 5, "missed": "all", "overlap": False}, "ConcurrencyLimit"),
        ({"every": 5, "id": "x"}, "no option 'id'"),
    ],
)
def test_a_mistake_is_refused_where_it_is_made(options, complaint):
    with pytest.raises(ConfigurationError, match=f"schedule 'report': .*{complaint}"):
        Router().schedule("report", "urn:report", **options)


def test_a_bad_name_target_or_payload_is_refused(app):
    with pytest.raises(ConfigurationError, match="name must be printable"):
        app.schedule("a\nb", "urn:report", every=5)
    with pytest.raises(ConfigurationError, match="a function under @app"):
        app.schedule("report", print, every=5)
    with pytest.raises(InvalidPayloadError, match="schedule 'report'"):
        app.schedule("report", "urn:report", {"n": float("nan")}, every=5)
    app.schedule("report", "urn:report", every=5)
    app.schedule("report", "urn:report", every=5)
    with pytest.raises(ConfigurationError, match="already a schedule named 'report'"):
        app.schedule("report", "urn:report", every=6)


def test_what_publish_would_refuse_keeps_the_worker_from_starting():
    with BabelQueue("memory://", schemas={"urn:report": {"required": ["kind"]}}) as app:
        app.handler("urn:other")(lambda data: pytest.fail("a message was taken"))
        app.publish("urn:other", {})
        app.schedule("report", "urn:report", every=5)
        with pytest.raises(InvalidPayloadError, match=r"schedule 'report'.*kind"):
            app.run(burst=True)
        assert app.stats().ready == 1


def test_a_broker_that_is_no_store_is_refused():
    with BabelQueue("amqp://127.0.0.1:1") as app, pytest.raises(ConfigurationError, match="state="):
        app.schedule("report", "urn:report", every=5)


def test_a_routers_job_runs_on_its_queue_and_knows_when_it_was_due(app):
    @dataclass
    class Request:
        kind: str

    router, seen = Router(), []

    @router.job("urn:report", queue="reports")
    def report(request: Request):
        seen.append((request, current_job().queue, current_job().scheduled_at))

    router.schedule("report", report, Request("sales"), every=timedelta(hours=1))
    app.include(router)
    clock = ScheduleClock(app, NOON)
    clock.advance(timedelta(minutes=59))
    assert drain(app) == 0
    clock.move_to(NOON + timedelta(hours=2))
    assert drain(app) == 2
    assert seen == [(Request("sales"), "reports", NOON + timedelta(hours=n)) for n in (1, 2)]
    with pytest.raises(ConfigurationError, match="cannot go back"):
        clock.move_to(NOON)


def test_options_hooks_and_subscribers_apply_to_each_tick():
    with BabelQueue("memory://", subscribers={"news": ["a", "b"]}, max_pending=1) as app:
        app.on("publishing")(lambda message: message.headers.update(hook="yes"))
        data, options = {"n": [1]}, {"key": "k", "headers": {"h": "v"}, "meta": {"tenant": 7}}
        app.schedule("report", "urn:report", data, every=60, queue="news", ttl=600, **options)
        data["n"].append(2)
        with record(app) as published:
            ScheduleClock(app, NOON).advance(120)
        assert [each.meta["subscriber"] for each in published] == ["a", "b", "a", "b"]
        for each in published:
            assert (each.data, each.key, each.meta["tenant"]) == ({"n": [1]}, b"k", 7)
            assert each.headers == {"h": "v", "hook": "yes"}


def test_a_hook_can_read_a_ticks_payload(app):
    app.on("publishing")(lambda message: message.headers.update(tenant=message.data["tenant"]))
    app.schedule("report", "urn:report", {"tenant": "acme"}, every=60)
    with record(app) as published:
        ScheduleClock(app, NOON).advance(60)
    assert [each.headers for each in published] == [{"tenant": "acme"}]


def test_a_hook_that_needs_a_request_does_not_stop_a_schedule(app, caplog):
    @app.on("publishing")
    def add_user(message):
        message.meta["half"] = "done"
        message.headers["user"] = ContextVar("user").get()

    app.on("publishing")(lambda message: message.headers.update(other="yes"))
    app.schedule("report", "urn:report", every=60)
    with record(app) as published:
        ScheduleClock(app, NOON).advance(120)
    assert [(it.headers, "half" in it.meta) for it in published] == [({"other": "yes"}, False)] * 2
    assert "hook failed on schedule 'report'" in caplog.text
    with pytest.raises(LookupError):
        app.publish("urn:report", {})


def test_the_clock_raises_what_keeps_a_tick_from_being_published(app, monkeypatch):
    monkeypatch.setattr(app.transport, "send", lambda messages: 1 / 0)
    app.schedule("report", "urn:report", every=60)
    with pytest.raises(ZeroDivisionError):
        ScheduleClock(app, NOON).advance(60)
