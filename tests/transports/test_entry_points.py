"""A third party's transport, installed as a wheel by pip."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from babelqueue import BabelQueue
from babelqueue.exceptions import ConfigurationError, UnsupportedError
from babelqueue.transports.registry import reinjector_for

ENTRY_POINTS = """[babelqueue.transports]
acme = acme_transport:AcmeTransport
memory = acme_transport:AcmeTransport
broken = acme_missing:AcmeTransport
text = builtins:str
twice = acme_transport:AcmeTransport
Twice = builtins:str
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel is written by hand, so that no build backend has to be downloaded."""
    folder = tmp_path_factory.mktemp("acme")
    path = folder / "acme_transport-1-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.write(Path(__file__).with_name("acme_transport.py"), "acme_transport.py")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: acme-transport\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": ENTRY_POINTS,
            "RECORD": "",
        }.items():
            wheel.writestr(f"acme_transport-1.dist-info/{name}", text)
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--target"]
    subprocess.run([*install, folder / "site", path], check=True)
    return folder / "site"


@pytest.fixture(autouse=True)
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)


def test_an_installed_scheme_publishes_retries_and_dead_letters():
    app, seen = BabelQueue(" ACME://host\n", max_attempts=2, retry_backoff=0), []

    @app.handler("urn:x")
    def handle(data, meta):
        seen.append(meta["id"])
        if data["fails"]:
            raise ValueError

    good, bad = app.publish_many("urn:x", [{"fails": False}, {"fails": True}])
    app.run(max_messages=3, timeout=30)
    assert (app.transport.url, seen, app.stats().dead) == ("acme://host", [good, bad, bad], 1)
    with pytest.raises(UnsupportedError, match="Acme does not support priority"):
        app.publish("urn:x", {}, priority=1)
    with pytest.raises(UnsupportedError, match="reinjector"):
        reinjector_for("acme://host", ["q"])


@pytest.mark.parametrize(
    ("scheme", "error"),
    [
        ("nobody", "must start with one of .*acme://"),
        ("broken", "cannot load acme_missing:AcmeTransport.*No module named"),
        ("text", "must return a Transport, not str"),
        ("twice", "AcmeTransport and builtins:str are each installed"),
    ],
)
def test_a_scheme_that_cannot_be_used_says_why(scheme, error):
    with pytest.raises(ConfigurationError, match=error):
        BabelQueue(f"{scheme}://host")


def test_a_built_in_scheme_reads_no_entry_points(site):
    program = """
import sys, babelqueue
babelqueue.BabelQueue("memory://").publish("urn:x", {})
assert not {"importlib.metadata", "acme_transport"} & sys.modules.keys()
"""
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", program], check=True, env=environment)
