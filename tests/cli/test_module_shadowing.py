"""Commands run in a folder that has a module with a standard module's name."""

import sys

import pytest

from tests.cli.conftest import PROGRAM

APP = """
from babelqueue import BabelQueue
app = BabelQueue()
app.register("urn:a", lambda data: print("handled"))
"""
LAUNCHERS = pytest.mark.parametrize(
    "launcher", [[PROGRAM], [sys.executable, "-m", "babelqueue"]], ids=["script", "module"]
)


@LAUNCHERS
@pytest.mark.parametrize(
    ("files", "target", "named"),
    [
        ({"queue.py": APP}, "queue", "queue.py"),
        ({"time.py": APP}, "time", "time.py"),
        ({"logging/__init__.py": "", "logging/jobs.py": APP}, "logging.jobs", "logging"),
        ({"email.py": "", "shop.py": "import smtplib" + APP}, "shop", "email.py"),
        ({"email.py": "import smtplib", "shop.py": "import email" + APP}, "shop", "email.py"),
        ({"email.py": "from shop import app", "shop.py": "import smtplib"}, "shop", "email.py"),
        ({"uuid.py": "Id = int", "shop.py": "from uuid import Id" + APP}, "shop", "uuid.py"),
    ],
)
def test_a_module_with_a_standard_name_is_named(run, tmp_path, launcher, files, target, named):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    done = run(*launcher, "worker", f"{target}:app", "--burst")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert f"{tmp_path / named} has the name of" in line


@LAUNCHERS
def test_a_standard_name_that_does_no_harm_is_allowed(run, app, tmp_path, launcher):
    (tmp_path / "sched.py").write_text(APP)
    (tmp_path / "gettext.py").write_text("")
    app.publish("urn:a", {})
    assert run(*launcher, "worker", "sched:app", "--burst").stdout == "handled\n"


def test_a_bug_in_such_a_module_is_not_blamed_on_its_name(run, tmp_path):
    (tmp_path / "sched.py").write_text("import netrc")
    (tmp_path / "netrc.py").write_text("1 / 0")
    assert "netrc.py:1: ZeroDivisionError" in run(PROGRAM, "worker", "sched:app").stderr
