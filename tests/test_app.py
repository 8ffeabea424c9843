import asyncio
import re
import subprocess
import sys
from collections import OrderedDict
from datetime import timedelta
from pathlib import Path

import pytest

import babelqueue
from babelqueue import BabelQueue
from babelqueue.exceptions import ConfigurationError, InvalidPayloadError, MessageTooLargeError


@pytest.mark.parametrize(
    "options",
    [
        {"on_unknown_urn": "deadletter"},
        {"max_attempts": 0},
        {"concurrency": 1.5},
        {"dead_letter": "no"},
        {"retry_jitter": "half"},
        {"retry_backoff": -1},
        {"retry_backoff_multiplier": 0},
        {"shutdown_timeout": float("nan")},
        {"queue": " "},
    ],
)
def test_a_wrong_option_is_named_at_start_up(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        BabelQueue("memory://", **options)


@pytest.mark.parametrize(
    "options", [{"dealy": 1}, {"delay": "1"}, {"key": 7}, {"headers": {"a": 1}}]
)
def test_a_wrong_publish_option_is_named_and_nothing_is_sent(options):
    app = BabelQueue("memory://")
    with pytest.raises(ConfigurationError, match=next(iter(options)).rstrip("s")):
        app.publish("urn:x", {}, **options)
    assert app.transport.size("default") == 0


def test_a_payload_that_would_fill_the_memory_is_refused_before_it_is_encoded():
    terabyte = {"rows": [["x" * 2**20] * 1000] * 1000}
    with pytest.raises(MessageTooLargeError, match="16,777,216 bytes"):
        BabelQueue("memory://").publish("urn:x", terabyte)


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_publish_checks_data_and_meta_of_any_kind_of_dict(kind):
    app, bad = BabelQueue("memory://"), kind(total=float("nan"))
    with pytest.raises(InvalidPayloadError, match=r"^/data/total is nan"):
        app.publish("urn:x", bad)
    with pytest.raises(InvalidPayloadError, match=r"^/meta/ext/total is nan"):
        app.publish("urn:x", {}, meta={"ext": bad})


def test_publish_takes_exactly_the_documented_depth():
    app, data = BabelQueue("memory://"), {}
    for _ in range(511):
        data = {"inner": data}
    app.publish("urn:x", data)
    with pytest.raises(InvalidPayloadError, match="512 levels"):
        app.publish("urn:x", {"inner": data})


def test_a_message_of_exactly_the_limit_is_accepted():
    app = BabelQueue("memory://")
    app.publish("urn:x", {"a": [""]})
    spare = app.transport.traits.max_message_bytes - len(app.transport.pop("default").body)
    app.publish("urn:x", {"a": ["x" * spare]})
    with pytest.raises(MessageTooLargeError, match="16,777,217 bytes"):
        app.publish("urn:x", {"a": ["x" * (spare + 1)]})


def test_with_no_url_the_environment_decides_and_then_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BABELQUEUE_URL", "sqlite:///named.db")
    with BabelQueue() as app:
        app.publish("urn:x", {})
    monkeypatch.delenv("BABELQUEUE_URL")
    with BabelQueue() as app:
        app.publish("urn:x", {}, delay=timedelta(hours=1))
        assert (app.stats().ready, app.stats().delayed) == (0, 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["babelqueue.db", "named.db"]


@pytest.mark.parametrize("way", ["plain", "async", "async stream"])
def test_a_stream_that_fails_says_how_far_it_got(way):
    app = BabelQueue("memory://")
    payloads = [{"n": float("nan") if n == 2500 else n} for n in range(3000)]

    async def stream():
        for payload in payloads:
            yield payload

    with pytest.raises(InvalidPayloadError, match=r"/data/n is nan.*item 2,500") as raised:
        if way == "plain":
            app.publish_many("urn:x", payloads)
        else:
            asyncio.run(app.apublish_many("urn:x", payloads if way == "async" else stream()))
    assert len(set(raised.value.published)) == app.stats().ready == 2000


def test_every_exported_name_exists_and_type_checkers_know_it():
    stub = Path(babelqueue.__file__).with_suffix(".pyi").read_text()
    assert set(re.findall(r" as (\w+)", stub)) == set(babelqueue.__all__)
    assert all(hasattr(babelqueue, name) for name in babelqueue.__all__)
    assert not hasattr(babelqueue, "missing")


def test_importing_the_app_loads_no_broker_client():
    code = "from babelqueue import BabelQueue; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "babelqueue.app" in loaded
    assert not {"redis", "pika", "confluent_kafka", "boto3", "asyncio", "click"} & set(loaded)


@pytest.mark.parametrize(
    ("package", "extra", "use"),
    [
        ("redis", "redis", "babelqueue.BabelQueue('redis://')"),
        ("pika", "amqp", "babelqueue.pika_transport"),
        ("confluent_kafka", "kafka", "babelqueue.kafka_retry"),
        ("boto3", "sqs", "babelqueue.sqs_transport"),
    ],
)
def test_a_missing_extra_names_itself(package, extra, use):
    code = f"import sys, babelqueue; sys.modules[{package!r}] = None; {use}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.endswith(f"pip install '.[{extra}]' in its clone\n")


def test_an_app_is_closed_at_the_end_of_async_with(tmp_path):
    async def leave_one_received():
        async with BabelQueue(url) as app:
            await app.apublish("urn:a", {})
            assert await app.receive(timeout=30).__aenter__()

    url = f"sqlite:///{tmp_path}/jobs.db"
    asyncio.run(leave_one_received())
    with BabelQueue(url) as app:
        assert (app.stats().ready, app.stats().in_flight) == (1, 0)
