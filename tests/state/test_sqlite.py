import sqlite3
from contextlib import closing

from babelqueue import BabelQueue
from babelqueue.state.base import Key, Put
from babelqueue.state.registry import store_for
from tests.support import wait_until

KEPT = Put(Key("c", "kept"), b"", 60)
EXPIRING = [Put(Key("c", str(number)), b"", 1e-6) for number in range(500)]


def test_later_writes_remove_expired_rows(tmp_path):
    path = tmp_path / "state.db"
    with store_for(f"sqlite:///{path}") as store:
        store.commit([[put] for put in EXPIRING])
        with closing(sqlite3.connect(path)) as file:
            names = "SELECT name FROM state"
            wait_until(
                lambda: store.commit([[KEPT]]) and file.execute(names).fetchall() == [("kept",)]
            )


def test_maintaining_the_queue_removes_expired_rows():
    with BabelQueue("memory://") as app:
        assert app.storage.maintain().removed_state == 0
        app._store().commit([[put] for put in (KEPT, *EXPIRING)])
        assert [app.storage.maintain().removed_state for _ in range(2)] == [500, 0]
        assert app._store().get([KEPT.key]) != [None]


def test_a_deleted_file_is_made_again(tmp_path):
    path = tmp_path / "state.db"
    with store_for(f"sqlite:///{path}") as store:
        store.commit([[KEPT]])
        path.unlink()
        assert store.get([KEPT.key]) == [None]
