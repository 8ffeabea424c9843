import stat
from pathlib import Path

import pytest


@pytest.fixture
def path(cli):
    return Path(cli.json("config", "path")["path"])


def test_a_flag_beats_the_environment_which_beats_the_file(cli, monkeypatch):
    def chosen(*flag):
        source = cli.json("config", "show", *flag)["queue"]["source"]
        return cli.json("publish", "urn:x", "{}", *flag)["queue"], source

    assert chosen() == ("default", "default")
    cli.run("config", "init", "--url", "sqlite:///saved.db", "--queue", 'sa"v\\ed é')
    assert chosen() == ('sa"v\\ed é', "file")
    assert cli.json("size") == {"size": 1}
    assert (cli.folder / "saved.db").exists()
    monkeypatch.setenv("BABELQUEUE_QUEUE", "exported")
    assert chosen() == ("exported", "environment")
    assert chosen("--queue", "flagged") == ("flagged", "flag")


def test_the_file_is_private_and_its_password_is_never_shown(cli, path):
    cli.run("config", "set", "url", input="redis://ada:hunter2@127.0.0.1/0\n")
    assert "hunter2" in path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    for form in ([], ["--json"]):
        assert "redis://***@127.0.0.1/0" in cli.run("config", "show", *form).stdout


@pytest.mark.parametrize(
    "options", ["{'password': 'hunter2'}", "%7B%27password%27%3A%27hunter2%27%7D"]
)
def test_the_password_of_a_rabbitmq_client_key_is_never_shown(cli, options):
    url = f"amqps://127.0.0.1/?ssl_options={options}&heartbeat=5"
    assert "ssl_options=***&heartbeat=5" in cli.run("config", "show", "--url", url).stdout
    assert "hunter2" not in cli.error("stats", url, status=2)


def test_set_keeps_the_other_settings_and_init_replaces_nothing(cli, path):
    cli.run("config", "init", "--queue", "orders")
    cli.run("config", "set", "url", "")
    assert "--force" in cli.error("config", "init", status=1)
    assert "must start with" in cli.error("config", "set", "url", "localhost", status=2)
    assert path.read_text() == 'queue = "orders"\n'


def test_a_file_saved_on_windows_is_read(cli, path):
    path.parent.mkdir()
    path.write_bytes(b'\xef\xbb\xbf# mine\r\n\r\nqueue = "orders"')
    assert cli.json("config", "show")["queue"]["value"] == "orders"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\nurl = redis://:hunter2@host", "line 2"),
        (b'ulr = "x"', "'ulr'"),
        (b"queue = 7", "must be text"),
        (b"\xff\xfe", "UTF-8"),
    ],
)
def test_a_bad_file_is_named_and_can_be_replaced(cli, path, content, cause):
    path.parent.mkdir()
    path.write_bytes(content)
    error = cli.error("stats", status=2)
    assert str(path) in error
    assert cause in error
    assert "hunter2" not in error
    cli.run("config", "init", "--force")
    cli.run("config", "show")


def test_an_empty_value_in_the_file_is_no_setting(cli, path):
    path.parent.mkdir()
    path.write_text('queue = ""')
    assert cli.json("config", "show")["queue"] == {"value": "default", "source": "default"}
