"""Commands whose output is closed."""

import os

import pytest

from tests.cli.conftest import PROGRAM

APP = """
from babelqueue import BabelQueue
app = BabelQueue()
app.register("urn:a", lambda data: print("handled"))
"""


@pytest.fixture
def redirected(run):
    return lambda line: run("sh", "-c", f'exec "$0" {line}', PROGRAM)


@pytest.mark.parametrize(
    "line", ["urn:a {} >&-", "urn:a {} >/dev/full", "urn:a --file jobs <&- >&- 2>&-"]
)
def test_publish_succeeds_when_it_cannot_print(redirected, app, tmp_path, line):
    (tmp_path / "jobs").write_text("{}")
    assert (redirected(f"publish {line}").returncode, app.stats().ready) == (0, 1)


@pytest.mark.parametrize("line", ["publish urn:a {} --json", "purge --yes", "dead redrive --all"])
def test_a_change_succeeds_when_the_reader_has_gone(run, app, line):
    app.publish("urn:a", {})
    reader, writer = os.pipe()
    os.close(reader)
    done = run(PROGRAM, *line.split(), stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("line", ["stats", "peek --json", "setup", "purge --yes"])
def test_other_commands_need_no_output(redirected, app, line):
    app.publish("urn:a", {})
    done = redirected(f"{line} >&-")
    assert (done.returncode, done.stderr) == (0, "")


def test_pop_takes_no_message_that_it_cannot_print(redirected, app):
    app.publish("urn:a", {})
    done = redirected("pop --ack --json >&-")
    assert (done.returncode, app.stats().ready) == (1, 1)
    assert "standard output is closed" in done.stderr
