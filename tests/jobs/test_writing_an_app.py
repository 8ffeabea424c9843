import asyncio
import contextvars
import threading
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import pytest

from babelqueue import BabelQueue, Router, Snooze, current_job
from babelqueue.exceptions import ConfigurationError
from babelqueue.testing import adrain, drain, record

URN = "urn:test:export"
request_id = contextvars.ContextVar("request_id", default=None)


@dataclass
class Request:
    n: int


@pytest.fixture
def app():
    with BabelQueue("memory://", max_attempts=2, retry_backoff=0) as app:
        yield app


def test_a_job_is_a_plain_function_and_goes_to_its_own_queue(app):
    seen = []

    @app.job(URN, queue="exports")
    def export(request: Request):
        """Exports."""
        job = current_job()
        job.progress(1, 2)
        seen.append((request, job.id, job.urn, job.queue, job.attempt, job.headers))

    export(Request(1))
    handle = export.enqueue(Request(2), headers={"a": "b"})
    other = app.publish(URN, {"n": 3})
    assert app.run(burst=True, timeout=0.05) == 2
    assert seen == [
        (Request(1), "", "", "", 1, {}),
        (Request(2), handle.id, URN, "exports", 1, {"a": "b"}),
        (Request(3), other, URN, "exports", 1, {}),
    ]
    assert (export.__name__, export.__doc__) == ("export", "Exports.")


def test_routers_nest_and_take_later_additions(app):
    inner, outer, ran = Router(), Router(), []
    job = inner.job(URN)(lambda data: ran.append("job"))
    with pytest.raises(ConfigurationError, match=r"app\.include"):
        job.enqueue({})
    outer.include(inner)
    app.include(outer)
    app.include(outer)
    inner.handler("urn:late")(lambda data: ran.append("late"))
    job.enqueue({})
    app.publish("urn:late", {})
    drain(app)
    assert ran == ["job", "late"]
    with pytest.raises(ConfigurationError, match="is handled by"):
        outer.handler(URN)(lambda data: None)


def lifespans(events):
    def plain():
        events.append("open")
        yield "pool"
        events.append("close")

    async def on_loop(app):
        async with asyncio.TaskGroup():
            events.append("open")
            yield "pool"
            events.append("close")

    return {
        "plain": contextmanager(plain),
        "bare": plain,
        "instance": contextmanager(plain)(),
        "async": asynccontextmanager(on_loop),
    }


RUNS = {
    "run": lambda app: app.run(max_messages=2),
    "serve": lambda app: asyncio.run(app.serve(max_messages=2)),
    "drain": drain,
    "adrain": lambda app: asyncio.run(adrain(app)),
}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("kind", lifespans([]))
def test_the_lifespan_is_entered_once_around_the_handlers(kind, run):
    events = []

    async def on_loop(data):
        events.append(current_job().resources)

    with BabelQueue("memory://", lifespan=lifespans(events)[kind]) as app:
        app.job("urn:a")(on_loop).enqueue({})
        app.job("urn:b")(lambda data: events.append(current_job().resources)).enqueue({})
        RUNS[run](app)
    assert events == ["open", "pool", "pool", "close"]


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("is_async", [False, True])
def test_no_message_is_taken_if_the_lifespan_fails(run, is_async):
    def plain():
        yield 1 / 0

    async def on_loop():
        yield 1 / 0

    with BabelQueue("memory://", lifespan=on_loop if is_async else plain) as app:
        app.job(URN)(lambda data: None).enqueue({})
        with pytest.raises(ZeroDivisionError):
            RUNS[run](app)
        assert app.stats().ready == 1


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("async_handler", [False, True])
@pytest.mark.parametrize("async_middleware", [False, True])
def test_middleware_goes_around_each_handler(app, run, async_handler, async_middleware):
    events = []

    @contextmanager
    def bound(job):
        token = request_id.set(job.headers["request-id"])
        try:
            yield
        except KeyError:
            events.append("swallowed")
        finally:
            request_id.reset(token)

    def plain_middleware(job):
        with bound(job):
            yield

    async def middleware_on_loop(job):
        await asyncio.sleep(0)
        with bound(job):
            yield

    def plain(data):
        assert async_handler or not asyncio._get_running_loop()
        events.append(request_id.get())
        data["needed"]

    async def on_loop(data):
        plain(data)

    @app.on("publishing")
    def add_request_id(message):
        message.headers["request-id"] = request_id.get()

    job = app.job(URN)(on_loop if async_handler else plain)
    app.middleware(middleware_on_loop if async_middleware else plain_middleware)
    for name, data in (("first", {"needed": 1}), ("second", {})):
        contextvars.Context().run(lambda n=name, d=data: request_id.set(n) and job.enqueue(d))
    RUNS[run](app)
    assert (events, app.stats().ready) == (["first", "second", "swallowed"], 0)


def test_the_publishing_hook_changes_only_its_own_message(app):
    @app.on("publishing")
    def number(message):
        message.meta.setdefault("ext", {}).setdefault("seen", []).append(message.data["n"])

    meta = {"ext": {"seen": []}}
    with record(app) as sent:
        app.publish_many(URN, [{"n": 1}, {"n": 2}], meta=meta)
        with pytest.raises(KeyError):
            app.publish(URN, {})
    assert [each.meta["ext"]["seen"] for each in sent] == [[1], [2]]
    assert meta == {"ext": {"seen": []}}


def test_drain_leaves_a_snoozed_job_for_the_next_call(app):
    attempts = []

    @app.job(URN)
    def wait(data):
        attempts.append(current_job().attempt)
        if len(attempts) < 4:
            raise Snooze(3600)

    wait.enqueue({})
    assert [drain(app) for _ in range(5)] == [1, 1, 1, 1, 0]
    assert attempts == [1] * 4


@pytest.mark.parametrize(
    ("use", "why"),
    [
        (lambda app: app.middleware(lambda job: None), "yield"),
        (lambda app: app.include(app), "Router"),
        (lambda app: app.job(lambda data: None), "needs a URN"),
        (lambda app: BabelQueue("memory://", lifespan=3), "context manager"),
        (lambda app: current_job().progress("half"), "numbers"),
        (lambda app: Snooze(-1), "seconds"),
    ],
)
def test_mistakes_are_named(app, use, why):
    with pytest.raises(ConfigurationError, match=why):
        use(app)


def test_an_app_without_these_features_runs_no_middleware_and_no_state_thread(app):
    app.job(URN)(lambda data: None).enqueue({})
    before = set(threading.enumerate())
    app.run(max_messages=1)
    assert app.middlewares.members == []
    assert "babelqueue-state" not in {each.name for each in set(threading.enumerate()) - before}
