import signal
import sqlite3
from contextlib import closing

import pytest

from babelqueue import BabelQueue
from tests.support import wait_until

OUTBOX = ("--outbox", "sqlite:///shop.db")


@pytest.fixture
def app(tmp_path):
    with BabelQueue(f"sqlite:///{tmp_path}/babelqueue.db") as app:
        yield app


@pytest.fixture
def publish(app, tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as db:

        def publish(**options):
            with db:
                app.publish("urn:a", {}, connection=db, **options)

        yield publish


def test_a_burst_sends_what_is_due(cli, app, publish):
    assert cli.json("relay", *OUTBOX, "--burst") == {"published": 0, "failed": 0}
    publish(delay=60)
    assert cli.json("relay", *OUTBOX, "--burst") == {"published": 1, "failed": 0}
    assert app.stats().delayed == 1


def test_a_mistyped_database_is_an_error(cli):
    assert "does not exist" in cli.error("relay", "--outbox", "sqlite:///typo.db", status=2)
    assert not (cli.folder / "typo.db").exists()


def test_it_runs_until_it_is_stopped(shell, app, publish):
    relay = shell.start("relay", *OUTBOX)
    publish()
    wait_until(lambda: app.stats().ready)
    relay.send_signal(signal.SIGTERM)
    assert relay.wait(30) == 0


@pytest.mark.parametrize("flag", [OUTBOX, ()], ids=["flag", "variable"])
def test_a_worker_relays_when_told_to(shell, publish, flag):
    if not flag:
        shell.env["BABELQUEUE_OUTBOX_URL"] = OUTBOX[1]
    source = "import babelqueue\napp = babelqueue.BabelQueue()\n"
    (shell.folder / "shop.py").write_text(source + "app.register('urn:a', lambda d: print('ran'))")
    publish()
    assert shell.run("worker", "shop:app", "--burst", *flag).stdout == "ran\n"
