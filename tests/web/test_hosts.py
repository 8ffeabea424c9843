"""The command, the demo and Django, each in processes of its own."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from babelqueue import BabelQueue
from tests.servers.base import LOOPBACK, free_port
from tests.support import wait_until
from tests.web.support import Client, add_dead

ROOT = Path(__file__).parents[2]
SITE = "tests.web.django_site"


@contextmanager
def python(*arguments, **variables):
    command, pipes = [sys.executable, *arguments], dict.fromkeys(("stdout", "stderr"), -1)
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, text=True, **pipes) as it:
        try:
            yield it
        finally:
            it.terminate()


@pytest.fixture
def url(tmp_path):
    with BabelQueue(url := f"sqlite:///{tmp_path}/q.db", queue="orders") as app:
        add_dead(app, "card #N expired", 2)
    return url


def test_the_command_prints_an_address_that_works_and_logs_no_token(url):
    with python("-m", "babelqueue", "dashboard", "--url", url, "--port=0", "--json") as process:
        printed = json.loads(process.stdout.readline())
        client = Client(f"http://{LOOPBACK}:{printed['port']}/")
        assert client.get().status == 401
        assert "2 dead letters" in client.get(printed["url"]).text
        client.act("pause?queue=orders", headers={"X-Forwarded-For": "forged"})
        proxied = client.send("GET", printed["url"], headers={"X-Forwarded-Proto": "https"})
        assert "Secure" in proxied.headers["set-cookie"]
        process.terminate()
        log = process.communicate()[1]
    assert "token holder at 127.0.0.1" in log and printed["token"] not in log


def test_the_command_starts_while_postgresql_is_down():
    with socket.socket() as unanswered:
        unanswered.bind((LOOPBACK, 0))
        url = f"postgresql://{LOOPBACK}:{unanswered.getsockname()[1]}/jobs"
        with python("-m", "babelqueue", "dashboard", "--url", url, "--port=0", "--json") as process:
            printed = json.loads(process.stdout.readline())
            client = Client(f"http://{LOOPBACK}:{printed['port']}/")
            client.send("GET", printed["url"])
            assert client.send("GET", "").status == 503


@pytest.mark.parametrize("kind", ["wsgi", "asgi"])
def test_django_serves_it_under_a_path(url, kind):
    port = free_port()
    server = {
        "wsgi": ["gunicorn", f"--bind={LOOPBACK}:{port}", "--workers=2", f"{SITE}:wsgi"],
        "asgi": ["uvicorn", f"--port={port}", "--no-access-log", f"{SITE}:asgi"],
    }[kind]
    client = Client(f"http://{LOOPBACK}:{port}/ops/")

    def answer():
        with suppress(ConnectionError):
            return client.get()

    with python("-m", *server, SITE_BROKER=url):
        assert wait_until(answer).status == 403
        client.cookies["user"] = "bob"
        assert "card # expired" in client.get("failures").text
        assert client.post("redrive?all=1").status == 403
        client.cookies["user"] = "ada"
        assert client.post("redrive?all=1", csrf="").status == 403
        assert client.send("GET", "", headers={"Host": "evil.test"}).status == 400
        assert client.get("static/dashboard.css").headers["content-type"].startswith("text/css")
        assert "Redrove 2 dead letters." in client.confirm(client.act("redrive?all=1")).text


def test_the_demo_fills_every_page():
    with python("examples/orders/traffic.py") as demo:
        address = [demo.stdout.readline() for _ in range(2)][1].split()[-1]
        (client := Client(address.partition("?")[0])).get(address)
        for path, text in {
            "": "urn:shop:emails:receipt",
            "schedules": "nightly-sales",
            "failures": "KeyError",
            "batches": "of 200 succeeded",
            "workers": "2 alive",
        }.items():
            wait_until(lambda: text in client.get(path).text, 60)  # noqa: B023
