"""examples/shop, over HTTP, with a web server and a worker in processes of their own."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest

from babelqueue import BabelQueue
from tests.outbox.tools import new_database
from tests.servers.base import LOOPBACK, free_port
from tests.support import wait_until

EXAMPLES = Path(__file__).parents[1] / "examples"


class Shop(ExitStack):
    def __init__(self, url, folder):
        super().__init__()
        self.url, self.folder, self.port = url, folder, free_port()

    def start(self, module, *arguments):
        process = subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            cwd=self.folder,
            env=os.environ | {"BABELQUEUE_URL": self.url, "PYTHONPATH": str(EXAMPLES)},
            stdout=self.enter_context((self.folder / f"{module}.log").open("w")),
        )
        self.callback(self.enter_context(process).kill)
        return process

    def ask(self, method, path, body=None, headers=()):
        with closing(HTTPConnection(LOOPBACK, self.port, timeout=60)) as http:
            headers = {"content-type": "application/json", **dict(headers)}
            http.request(method, path, None if body is None else json.dumps(body), headers)
            response = http.getresponse()
            return response.status, json.loads(response.read() or "null")

    def is_up(self):
        with suppress(ConnectionError):
            return self.ask("GET", "/jobs/none")[0] == 404

    def status(self, job):
        return self.ask("GET", f"/jobs/{job}")[1]


@pytest.fixture(params=["sqlite", "postgres"])
def shop(request, tmp_path, server_url, queue):
    with ExitStack() as stack:
        url = f"sqlite:///{tmp_path}/shop.db"
        if request.param == "postgres":
            url = stack.enter_context(new_database(server_url("postgres"), queue))
        shop = stack.enter_context(Shop(url, tmp_path))
        assert shop.start("babelqueue", "setup").wait() == 0
        assert shop.start("shop.database").wait() == 0
        shop.start("uvicorn", "shop.web:api", "--host", LOOPBACK, "--port", str(shop.port))
        wait_until(shop.is_up, 60)
        yield shop


def test_orders_ship_once_paid_and_reports_are_made_or_cancelled(shop):
    order = {"reference": "a", "customer": "Zoë", "cents": 250}
    _, placed = shop.ask("POST", "/orders", order, {"x-request-id": "r-1"})
    assert shop.status(placed["job"])["state"] == "queued"
    assert shop.ask("POST", "/orders", order)[0] == 409
    with BabelQueue(shop.url) as app:
        assert app.stats().ready == 1  # The second order's job was rolled back with it.

    worker = shop.start("babelqueue", "worker", "shop.jobs:app")
    ran = (shop.folder / "babelqueue.log").read_text
    wait_until(lambda: ran().count("urn:shop:orders:ship attempt 1 for request 'r-1'") >= 2, 60)
    assert shop.ask("POST", "/orders/a/payment")[0] == 204
    wait_until(lambda: shop.status(placed["job"])["state"] == "succeeded")
    assert shop.status(placed["job"])["attempts"] == 1
    assert shop.ask("GET", f"/reports/{placed['job']}")[0] == 404

    quick = shop.ask("POST", "/reports", {})[1]["job"]
    assert shop.ask("GET", f"/reports/{quick}") == (200, {"cents_by_customer": {"Zoë": 250}})

    slow = shop.ask("POST", "/reports", {"seconds_per_customer": 600})[1]["job"]
    progress = wait_until(lambda: shop.status(slow)["progress"])
    assert progress == {"done": 0, "total": 1, "message": "adding up"}
    assert shop.ask("DELETE", f"/jobs/{slow}") == (200, {"cancelled": True})
    assert shop.ask("GET", f"/reports/{slow}")[0] == 410
    assert shop.status(slow)["state"] == "cancelled"

    worker.terminate()
    assert worker.wait(30) == 0
