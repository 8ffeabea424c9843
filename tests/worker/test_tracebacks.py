import json
import logging
import traceback

import pytest

from babelqueue import BabelQueue
from babelqueue.worker.tracebacks import LOGGED_EACH_MINUTE, TracebackQuota, format_traceback


def plain(text):
    raise ValueError(text)


def elsewhere(text):
    raise ValueError(text)


def caused(text):
    raise RuntimeError("outer") from raised(plain, text)


def interrupted(text):
    try:
        caused(text)
    except RuntimeError:
        {}[text]


def suppressed(text):
    try:
        plain(text)
    except ValueError:
        raise KeyError(text) from None


def never_raised_cause(text):
    raise RuntimeError from OSError(text)


def noted(text):
    error = raised(plain, "")
    error.add_note(f"{text}\nand more")
    raise error


def grouped(text):
    raise RuntimeError from ExceptionGroup("two", [raised(plain, text), raised(caused, text)])


def circular(text):
    first, second = raised(plain, text), raised(elsewhere, text)
    first.__cause__, second.__cause__ = second, first
    raise first


def bad_syntax(text):
    compile(f"{text} (", "text", "exec")


def recursive(text, depth=20):
    recursive(text, depth - 1) if depth else plain(text)


def raised(function, text="x"):
    try:
        function(text)
    except Exception as error:
        return error


FAILURES = [plain, elsewhere, caused, interrupted, suppressed, never_raised_cause, noted, grouped]
FAILURES += [circular, bad_syntax, recursive]


@pytest.mark.parametrize("function", FAILURES)
def test_a_traceback_is_pythons_own_also_when_its_frames_were_seen_before(function):
    for text in ("first", "second"):
        error = raised(function, text)
        assert format_traceback(error) == "".join(traceback.format_exception(error))


def test_each_traceback_has_its_own_quota_for_each_level_and_minute():
    now = [0.0]
    quota = TracebackQuota(lambda: now[0])
    expected = [True] * LOGGED_EACH_MINUTE + [False]
    for now[0] in (0.0, 60.0):
        for function in FAILURES:
            for level in (logging.WARNING, logging.ERROR):
                errors = [raised(function, f"order {n}") for n in range(len(expected))]
                assert [quota.allows(error, level) for error in errors] == expected


def test_in_an_outage_each_failure_has_a_line_and_each_dead_letter_a_traceback(caplog):
    with BabelQueue("memory://", max_attempts=2, retry_backoff=0, dead_letter=True) as app:
        app.register("urn:x", lambda data: caused(f"order {data['n']}."))
        app.publish_many("urn:x", [{"n": n} for n in range(20)])
        app.consume(max_messages=40)
        letters = [json.loads(app.transport.pop("default.dlq").body) for _ in range(20)]
    lines = [record for record in caplog.records if "RuntimeError 'outer'" in record.message]
    assert len(lines) == 40
    assert 0 < sum(bool(line.exc_info) for line in lines) < 40
    for line in lines:
        assert bool(line.exc_info) != line.message.endswith("(traceback as before)")
    for letter in letters:
        text = letter["dead_letter"]["traceback"]
        assert f"ValueError: order {letter['data']['n']}." in text
        assert "in plain" in text and "in caused" in text


def test_a_hook_still_gets_the_error_with_its_frames():
    errors = []
    with BabelQueue("memory://", max_attempts=1, dead_letter=True) as app:
        app.register("urn:x", lambda data: plain("x"))
        app.on("dead")(lambda event: errors.append(event.error))
        app.publish("urn:x", {})
        app.consume(max_messages=1)
    assert "in plain" in "".join(traceback.format_exception(*errors))
