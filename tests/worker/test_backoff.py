import logging

import pytest

from babelqueue import BabelQueue
from babelqueue.exceptions import ConfigurationError
from babelqueue.testing import drain
from tests.contract.stage import fail


def waits(app_options, handler_options=None, urn="urn:x"):
    """The wait after each failure of one message, up to its dead letter."""
    seen = []
    with BabelQueue("memory://", **app_options) as app:
        app.register("urn:x", fail, **handler_options or {})
        app.on("retried")(lambda event: seen.append(event.delay))
        app.publish(urn, {})
        drain(app, raise_errors=False)
        assert app.stats().dead == 1
    return seen


@pytest.mark.parametrize("urn", ["urn:x", "urn:from:a:newer:deploy"])
def test_by_default_a_message_outlasts_a_five_minute_outage(urn):
    seen = waits({}, urn=urn)
    assert len(seen) == 9
    assert all(0.75 * 2**n <= wait <= 2**n for n, wait in enumerate(seen))
    assert sum(seen) > 300
    assert seen != waits({}, urn=urn)


def test_the_default_wait_stops_growing_at_ten_minutes():
    assert 450 <= max(waits({"max_attempts": 30})) <= 600


def fixed(failures, error):
    return 7


EXACT = {"retry_jitter": "none"}


@pytest.mark.parametrize(
    ("app_options", "handler_options", "expected"),
    [
        ({"retry_backoff": 0}, {}, [0, 0, 0]),
        ({"retry_backoff": 5}, {}, [5, 5, 5]),
        ({"retry_backoff": 700, "retry_backoff_multiplier": 2}, {}, [700, 1400, 2800]),
        (EXACT, {}, [1, 2, 4]),
        (EXACT | {"retry_backoff_multiplier": 3}, {}, [1, 3, 9]),
        (EXACT | {"retry_backoff_max": 3}, {}, [1, 2, 3]),
        ({}, {"retry_backoff": 5}, [5, 5, 5]),
        ({"retry_backoff": 1, "retry_backoff_multiplier": 3}, {"retry_backoff": 5}, [5, 15, 45]),
        ({"retry_backoff": 5}, {"retry_backoff_multiplier": 2}, [5, 10, 20]),
        ({"retry_backoff": 1, "retry_backoff_multiplier": 3}, {"retry_backoff": fixed}, [7, 7, 7]),
        ({"retry_backoff": fixed}, {}, [7, 7, 7]),
        ({"retry_backoff": fixed}, EXACT, [1, 2, 4]),
    ],
)
def test_options_shape_the_waits(app_options, handler_options, expected):
    assert waits(app_options | {"max_attempts": 4}, handler_options) == expected


def test_a_function_takes_no_shape(app):
    with pytest.raises(ConfigurationError, match="takes no multiplier"):
        app.register("urn:x", fail, retry_backoff=fixed, retry_jitter="full")


def test_a_burst_says_when_each_retry_comes_and_how_many_it_leaves(caplog):
    failed_once = set()

    def fail_once(data, meta):
        if meta["id"] not in failed_once:
            failed_once.add(meta["id"])
            raise OSError

    with BabelQueue("memory://", retry_backoff=60) as app:
        app.register("urn:waits", fail)
        app.register("urn:recovers", fail_once, retry_backoff=0)
        app.publish_many("urn:waits", [{}] * 3)
        app.publish("urn:recovers", {})
        app.publish("urn:waits", {}, delay=60)
        with caplog.at_level(logging.WARNING):
            app.run(burst=True, timeout=0.1)
    assert caplog.text.count("failed attempt 1 and runs again in 60 s") == 3
    assert "leaves 3 retries waiting on 'default'; the next is due in 5" in caplog.text
