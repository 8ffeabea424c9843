import os
import subprocess
import sys

import pytest

SHOP = """
from babelqueue import BabelQueue

app = BabelQueue("sqlite:///real.db")
"""
DJANGO_SHOP = """
import django
from django.conf import settings

from babelqueue.django import get_app

settings.configure(
    INSTALLED_APPS=["babelqueue.django"], BABELQUEUE={"broker_url": "sqlite:///real.db"}
)
django.setup()
app = get_app()
"""
TESTS = """
import sys

import pytest

assert "babelqueue.app" not in sys.modules and "msgspec" not in sys.modules

from babelqueue.testing import drain
from shop import app

double = app.job("urn:double", track=True)(lambda data: data["n"] * 2)


@pytest.mark.parametrize("n", [1, 2])
def test_a_job(babelqueue_app, babelqueue_published, n):
    handle = double.enqueue({"n": n})
    babelqueue_published.assert_published("urn:double")
    assert drain(babelqueue_app) == 1
    assert handle.result(0) == n * 2
    double.enqueue({"n": 0})
"""


def run_pytest(folder, shop, setting):
    (folder / "shop.py").write_text(shop)
    (folder / "test_shop.py").write_text(TESTS)
    (folder / "pytest.ini").write_text(f"[pytest]\n{setting}")
    # By its entry point's name, and without the other installed plugins, which load slowly.
    command = [sys.executable, "-m", "pytest", "-q", "-p", "babelqueue"]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    ("shop", "setting"),
    [(SHOP, "babelqueue_app = shop:app"), (DJANGO_SHOP, "")],
    ids=["module", "django"],
)
def test_each_test_gets_an_empty_queue_and_store(tmp_path, shop, setting):
    assert "2 passed" in run_pytest(tmp_path, shop, setting)
    assert not (tmp_path / "real.db").exists()


def test_a_missing_app_names_the_setting(tmp_path):
    assert "set babelqueue_app = MODULE:APP" in run_pytest(tmp_path, SHOP, "")
