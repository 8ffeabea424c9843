import asyncio
import functools
import json
import subprocess
import sys
import threading

import pytest
from asgiref.sync import async_to_sync, sync_to_async

from babelqueue import BabelQueue
from babelqueue.exceptions import ConfigurationError
from tests.worker.test_handlers import passes_on


def first(data):
    pass


def second(data):
    pass


def run_one(app):
    message_id = app.publish("urn:x", {"n": 1})
    app.run(max_messages=1)
    return message_id


def dead_letter(app):
    return json.loads(app.transport.pop("default.dlq").body)["dead_letter"]


def test_a_worker_with_no_handlers_refuses_to_start(app):
    app.publish("urn:x", {})
    with pytest.raises(ConfigurationError, match="no handlers"):
        app.run(burst=True)
    with pytest.raises(ConfigurationError, match="no handlers"):
        asyncio.run(app.serve(burst=True))
    assert app.stats().ready == 1


def test_a_second_handler_for_a_urn_is_refused_unless_it_is_meant(app):
    app.register("urn:x", first)
    app.register("urn:x", first, max_attempts=1)
    with pytest.raises(ConfigurationError, match=r"first \(.*py:\d+\).*second \(.*replace=True"):
        app.register(" urn:x ", second)
    seen = []
    app.register("urn:x", seen.append, replace=True)
    run_one(app)
    assert seen == [{"n": 1}]


def test_an_unknown_option_is_named(app):
    with pytest.raises(ConfigurationError, match=r"no option 'max_retries'.*max_attempts"):
        app.handler("urn:x", max_retries=3)(first)


@pytest.mark.parametrize("decorate", [lambda function: function, passes_on])
def test_a_parameter_keeps_its_default_unless_it_is_meta_or_envelope(app, decorate):
    seen = []
    handlers = [
        lambda data, dry_run=False: seen.append(dry_run),
        lambda data, meta, dry_run=False: seen.append((meta["queue"], dry_run)),
        lambda data, meta=None: seen.append(meta["queue"]),
        lambda data, dry_run=False, meta=None: seen.append((dry_run, meta["queue"])),
        lambda data, envelope=None: seen.append(envelope["job"]),
        lambda data, *, meta, envelope: seen.append((meta["queue"], envelope["job"])),
    ]
    for handler in handlers:
        app.register("urn:x", decorate(handler), replace=True)
        run_one(app)
    queue = "default"
    assert seen == [False, (queue, False), queue, (False, queue), "urn:x", (queue, "urn:x")]


@pytest.mark.parametrize("schemas", [None, {"urn:x": {"type": "object"}}])
@pytest.mark.parametrize("beside_an_async_handler", [False, True])
def test_asgirefs_adapters_are_handlers(schemas, beside_an_async_handler):
    seen = []

    def plain(data):
        seen.append("plain")

    async def on_loop(data, meta):
        seen.append(meta["queue"])

    with BabelQueue("memory://", schemas=schemas) as app:
        if beside_an_async_handler:
            app.register("urn:other", on_loop)
        for handler in (sync_to_async(plain), async_to_sync(on_loop)):
            app.register("urn:x", handler, replace=True)
            run_one(app)
    assert seen == ["plain", "default"]


def test_a_decorator_without_wraps_is_told_to_use_it(app):
    def careless(function):
        return lambda *args, **kwargs: function(*args, **kwargs)

    class Careless:
        def __call__(self, *args, **kwargs):
            return first(*args, **kwargs)

    with pytest.raises(ConfigurationError, match=r"first takes.*functools\.wraps"):
        app.register("urn:x", careless(first))
    app.register("urn:all", careless(lambda data, meta, envelope: None))
    app.register("urn:x", Careless(), max_attempts=1)
    run_one(app)
    assert "functools.wraps" in dead_letter(app)["error"]


@pytest.mark.parametrize("beside_an_async_handler", [False, True])
def test_a_coroutine_behind_a_plain_decorator_is_cancelled_in_time(app, beside_an_async_handler):
    async def hangs(data):
        await asyncio.Event().wait()

    if beside_an_async_handler:
        app.register("urn:other", hangs)
    app.register("urn:x", passes_on(hangs), timeout=0.1, max_attempts=1)
    run_one(app)
    assert dead_letter(app)["exception"] == "HandlerTimeoutError"


class Stored:
    def __init__(self, function):
        self.function = function

    def __call__(self, *args):
        return self.function(*args)


def bare(function):
    return lambda data, *rest: function(data, *rest)


@pytest.mark.parametrize(
    "decorate", [bare, Stored, lambda f: bare(bare(f)), lambda f: passes_on(bare(f))]
)
def test_no_decorator_without_wraps_lets_meta_replace_a_default(app, decorate):
    with pytest.raises(ConfigurationError, match=r"functools\.wraps"):
        app.register("urn:x", decorate(lambda data, dry_run=False: None))


def test_a_handler_that_uses_its_own_star_args_gets_all_three(app):
    seen = []

    def record(count):
        seen.append(count)

    app.register("urn:x", lambda *args, **kwargs: record(len(args)))
    run_one(app)
    assert seen == [3]


def test_a_plain_decorator_that_runs_its_own_loop_stays_on_the_calling_thread(app):
    threads = []

    async def on_loop(data):
        threads.append(threading.current_thread())

    app.register("urn:x", functools.wraps(on_loop)(lambda data: asyncio.run(on_loop(data))))
    run_one(app)
    assert threads == [threading.current_thread()]


def test_partial_keeps_what_it_bound(app):
    seen = []
    app.register("urn:x", functools.partial(lambda data, tag: seen.append(tag), tag="bound"))
    run_one(app)
    assert seen == ["bound"]


def test_a_worker_refuses_to_start_under_gevent():
    program = (
        "from gevent import monkey; monkey.patch_all()\n"
        "from babelqueue import BabelQueue\n"
        "app = BabelQueue('memory://'); app.register('urn:x', lambda data: None); app.run()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ConfigurationError: gevent has patched this process" in done.stderr
