"""`babelqueue worker --reload`."""

from babelqueue import BabelQueue
from babelqueue.cli.runner.reloading import SourceWatcher
from tests.support import wait_until

SHOP = """
import time
from pathlib import Path
from babelqueue import BabelQueue

app = BabelQueue()

@app.handler("urn:job")
def job(data):
    print("began VERSION", flush=True)
    while not Path("gate").exists():
        time.sleep(0.01)
    print("ended VERSION", flush=True)
"""


def read_until(stream, text):
    assert any(text in line for line in stream)


def test_an_edit_lets_the_running_job_finish_and_a_syntax_error_is_survived(shell, broker):
    app, source = BabelQueue(transport=broker), shell.folder / "shop.py"
    source.write_text(SHOP.replace("VERSION", "1"))
    app.publish("urn:job", {})
    worker = shell.start("worker", "shop:app", "--reload")
    assert worker.stdout.readline() == "began 1\n"
    source.write_text("def broken(:")
    read_until(worker.stderr, "shop.py has changed")
    (shell.folder / "gate").touch()
    assert worker.stdout.readline() == "ended 1\n"
    read_until(worker.stderr, "SyntaxError")
    read_until(worker.stderr, "tried again after a change")
    app.publish("urn:job", {})
    source.write_text(SHOP.replace("VERSION", "2"))
    assert worker.stdout.readline() == "began 2\n"
    worker.terminate()
    assert (worker.wait(30), worker.stdout.read()) == (0, "ended 2\n")
    assert (app.stats().ready, app.stats().in_flight) == (0, 0)


def test_only_the_projects_own_python_files_count(tmp_path):
    ignored = ["any-name/lib/a.py", ".tox/a.py", "lib/site-packages/a.py", "queue.db", ".#shop.py"]
    for name in [*ignored, "any-name/pyvenv.cfg", "shop/jobs.py"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    with SourceWatcher(str(tmp_path)) as watcher:
        for name in ignored:
            (tmp_path / name).write_text("changed")
        assert not any(watcher.has_changed() for _ in range(4))
        (tmp_path / "shop/jobs.py").write_text("changed")
        wait_until(watcher.has_changed)
