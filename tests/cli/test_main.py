import subprocess
import sys

import pytest

from babelqueue import __version__
from babelqueue.cli import main


def paths_under(command, *path):
    yield path
    for name, child in getattr(command, "commands", {}).items():
        yield from paths_under(child, *path, name)


@pytest.mark.parametrize("command", list(paths_under(main)), ids=" ".join)
def test_help_has_an_example_and_loads_neither_the_library_nor_rich(shell, command):
    shell.env["PYTHONPROFILEIMPORTTIME"] = "1"
    done = shell.run(*command, "--help")
    assert " ".join(["babelqueue", *command]) in done.stdout.partition("Example:")[2]
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"babelqueue.app", "msgspec", "redis", "sqlite3", "rich"}


def test_the_package_runs_as_a_module():
    output = subprocess.check_output([sys.executable, "-m", "babelqueue", "--version"], text=True)
    assert output == f"babelqueue, version {__version__}\n"


def test_no_arguments_list_the_commands(shell):
    assert "Commands:" in shell.run(status=2).stderr


@pytest.mark.parametrize("arguments", [["wroker"], ["--nope"], ["worker"], ["publish", "urn:x"]])
def test_misuse_is_one_line_that_points_to_help(shell, arguments):
    assert "--help" in shell.error(*arguments, status=2)


@pytest.mark.parametrize(
    "url",
    [
        "redis://ada:hunter2@127.0.0.1/0",
        "redis://127.0.0.1/0?password=hunter2",
        "kafka://127.0.0.1?sasl.oauthbearer.assertion.private.key.passphrase=hunter2",
        "kafka://127.0.0.1?sasl.oauthbearer.config=key%3Dhunter2",
    ],
)
def test_a_misplaced_url_is_quoted_without_its_password(shell, url):
    error = shell.error("publish", "urn:x", "{}", url, status=2)
    assert "127.0.0.1" in error
    assert "hunter2" not in error


def test_an_error_spells_out_control_characters(shell):
    assert r"a\x1b[2J\nb" in shell.error("publish", "urn:x", "{}", "a\x1b[2J\nb", status=2)


@pytest.mark.parametrize(
    "command",
    [
        *("stats", "size", "peek", "inspect x", "pop", "ack x", "release x", "dead list"),
        *("dead show", "dead summary", "dead redrive --all", "dead purge --all --yes"),
        *("purge --yes", "maintain", "backup copy.db", "pause", "resume", "workers"),
    ],
)
def test_a_missing_queue_file_is_an_error_and_is_not_created(cli, command):
    error = cli.error(*command.split(), "--url", "sqlite:///typo.db", "--queue", "q", status=1)
    assert "no queue file" in error
    assert not list(cli.folder.iterdir())


@pytest.mark.parametrize("command", ["peek", "pop", "dead list", "dead show", "dead summary"])
def test_message_text_is_never_interpreted(cli, app, command):
    text = "[bold]:smile:\x1b[2J\x9b"

    @app.handler(text)
    def fail(data):
        raise ValueError(text)

    app.publish(text, {})
    app.run(max_messages=1)
    app.publish(text, {"text": text}, headers={"note": text})
    shown = cli.run(*command.split()).stdout
    assert r"[bold]:smile:\x1b[2J\x9b" in shown
    assert shown.replace("\n", "").isprintable()
