"""A ttl that travels in the envelope, as it does on brokers with no expiry of their own."""

import json
import time
from functools import partial

import pytest

from babelqueue import BabelQueue, EnvelopeCodec
from babelqueue.exceptions import ConfigurationError
from babelqueue.redrive import redrive
from babelqueue.testing import drain, record
from babelqueue.worker.policy import Policy


def app_with(handler, url="memory://?like=redis", **options):
    app = BabelQueue(url, **options)
    app.register("urn:x", handler)
    return app


def body_expiring_at(expires_at, **members):
    envelope = EnvelopeCodec.make("urn:x", {}) | members
    envelope["meta"]["ext"] = {"babelqueue": {"expires_at": expires_at}}
    return json.dumps(envelope)


def test_it_is_logged_and_fires_no_hook(caplog):
    app = app_with((events := []).append)
    for name in ("succeeded", "retried", "dead"):
        app.on(name)(events.append)
    message_id = app.publish("urn:x", {}, ttl=0.001)
    time.sleep(0.01)
    assert drain(app) == 1
    (line,) = caplog.records
    assert (line.levelname, line.message_id, events) == ("WARNING", message_id, [])
    assert "has expired" in line.getMessage()


def test_it_survives_a_retry_and_a_fan_out(monkeypatch):
    runs, now = [], [time.time()]
    monkeypatch.setattr("babelqueue.app.Policy", partial(Policy, clock=lambda: now[0]))

    def fail_late(data, meta):
        runs.append(meta["subscriber"])
        now[0] = meta["ext"]["babelqueue"]["expires_at"] / 1000 + 0.002
        raise RuntimeError

    app = app_with(fail_late, subscribers={"default": ["a", "b"]})
    app.publish("urn:x", {}, ttl=600)
    assert drain(app, "default.a", raise_errors=False) == 2
    assert drain(app, "default.b") == 1
    assert (runs, app.stats("default.a").dead) == (["a"], 0)


def test_a_delay_counts_towards_it():
    app = app_with((handled := []).append)
    app.publish("urn:x", {}, ttl=0.01, delay=0.05)
    assert (app.run(max_messages=1, timeout=None), handled) == (1, [])


@pytest.mark.parametrize("url, ttl", [("memory://", 60), ("memory://?like=redis", None)])
def test_the_envelope_is_unchanged_unless_it_has_to_carry_the_ttl(url, ttl):
    with record(app := BabelQueue(url)) as published:
        app.publish("urn:x", {}, ttl=ttl)
    assert "ext" not in published[0].meta


def test_the_callers_own_extensions_are_kept_and_not_changed():
    meta = {"ext": {"acme": 1}}
    with record(app := app_with(print)) as published:
        app.publish("urn:x", {}, ttl=60, meta=meta)
    assert (list(published[0].meta["ext"]), meta) == (["acme", "babelqueue"], {"ext": {"acme": 1}})
    with pytest.raises(ConfigurationError, match="must be mappings, not int"):
        app.publish("urn:x", {}, ttl=60, meta={"ext": 1})


@pytest.mark.parametrize(
    "expires_at, runs", [("1", 1), (True, 1), (None, 1), (1.5, 1), (10**400, 1), (-(10**400), 0)]
)
def test_an_odd_expiry_from_another_producer_does_no_harm(expires_at, runs):
    app = app_with((handled := []).append)
    app.transport.publish("default", body_expiring_at(expires_at))
    assert (drain(app), len(handled)) == (1, runs)


def test_another_sdks_dead_letter_does_not_expire_where_it_is_or_after_a_redrive():
    app = app_with((handled := []).append)
    for _ in range(2):
        app.transport.publish("default.dlq", body_expiring_at(1, dead_letter={"reason": "failed"}))
    drain(app, "default.dlq", max_messages=1)
    redrive(app.transport, "default.dlq")
    drain(app)
    assert len(handled) == 2
