import json
import os
import signal

import pytest

from tests.support import FRAGILE_DATA, wait_until


def test_the_program_gets_the_body_and_its_arguments_untouched(shell, app):
    body = b'{"job":"urn:$(x)","data":' + FRAGILE_DATA + b"}"
    app.transport.publish("default", body)
    script = 'cat; echo "$BABELQUEUE_URN $1"'
    done = shell.run("exec", "--burst", "--", "sh", "-c", script, "sh", "$HOME; *")
    assert done.stdout == f"{body.decode()}\nurn:$(x) $HOME; *\n"
    assert app.storage.queues() == []


def test_a_failure_is_retried_and_its_output_is_in_the_dead_letter(shell, cli, app):
    app.publish("urn:x", {})
    script = 'echo "$BABELQUEUE_ATTEMPTS" >> runs; seq 100000; echo no stock >&2; exit 7'
    shell.run("exec", "--burst", "--max-attempts", "2", "--", "sh", "-c", script)
    assert (shell.folder / "runs").read_text() == "0\n1\n"
    error = cli.json("dead", "show")["error"]
    assert error.startswith("exit status 7\nno stock\n")
    assert error.endswith("100000")


def test_a_timeout_kills_the_program_and_its_children(shell, cli, app):
    app.publish("urn:x", {})
    os.mkfifo(shell.folder / "alive")
    arguments = "exec", "--burst", "--max-attempts", "1", "--timeout", "2", "--"
    process = shell.start(*arguments, "sh", "-c", "sleep 600 > alive & wait")
    assert (shell.folder / "alive").read_text() == ""  # ends only when the child does
    assert process.wait(30) == 0
    assert "timeout of 2 s" in cli.json("dead", "show")["error"]


def test_a_signal_lets_the_running_program_finish(shell, app):
    app.publish("urn:x", {})
    script = "touch started; until test -e go; do sleep 0.02; done"
    process = shell.start("exec", "--json", "--", "sh", "-c", script)
    wait_until((shell.folder / "started").exists)
    process.send_signal(signal.SIGTERM)
    (shell.folder / "go").touch()
    assert process.wait(30) == 0
    assert json.loads(process.stderr.readline())["level"] == "INFO"
    assert app.storage.queues() == []


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_no_program_outlives_a_second_signal_or_a_kill(shell, app, stop):
    app.publish("urn:x", {})
    os.mkfifo(shell.folder / "alive")
    script = "sleep 0.2; sleep 600 > alive & wait"
    process = shell.start("exec", "--", "sh", "-c", script)
    with (shell.folder / "alive").open() as alive:
        wait_until(lambda: process.send_signal(stop) or process.poll())
        assert alive.read() == ""  # ends only when the program's child does


def test_a_program_that_cannot_start_costs_no_message(shell, app):
    app.publish("urn:x", {})
    assert "not a program" in shell.error("exec", "--", "./absent", status=2)
    script = shell.folder / "script"
    script.write_text("#!/no/such/interpreter\n")
    script.chmod(0o700)
    assert "cannot start" in shell.run("exec", "--", "./script", status=1).stderr
    assert [it.attempts for it in app.storage.messages("default")] == [0]
