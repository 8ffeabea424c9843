"""Publishing from a web server whose workers gevent has patched."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

from babelqueue.testing.contract.rig import PATIENCE
from tests.contract.stage import across_processes
from tests.servers.base import LOOPBACK

REQUESTS = 40


def serve(stage, options, publishes_at_import):
    """Start gunicorn. Returns its process and its port."""
    environment = os.environ | {
        "APP_SETTINGS": json.dumps({"broker_url": stage.url, "queue": stage.queue}),
        "PUBLISH_AT_IMPORT": "1" * publishes_at_import,
        "HOME": str(stage.directory),  # where gunicorn keeps its control socket
    }
    with socket.create_server((LOOPBACK, 0)) as listener:
        command = [
            sys.executable,
            "-m",
            "gunicorn",
            "-k",
            "gevent",
            "--graceful-timeout",
            "10",
            *options,
        ]
        command += ["--bind", f"fd://{listener.fileno()}", "--pythonpath", Path(__file__).parent]
        command += ["web:application"]
        server = subprocess.Popen(
            command, cwd=stage.directory, env=environment, pass_fds=[listener.fileno()]
        )
        stage.enter_context(server)
        stage.callback(server.terminate)
        return server, listener.getsockname()[1]


@across_processes
@pytest.mark.parametrize(
    ("options", "publishes_at_import"),
    [([], False), (["--preload"], False), (["--preload"], True)],
    ids=["plain", "preloaded", "preloaded and used"],
)
def test_concurrent_requests_publish_under_gunicorn(stage, options, publishes_at_import, capfd):
    server, port = serve(stage, options, publishes_at_import)

    def request(number):
        with closing(HTTPConnection(LOOPBACK, port, timeout=PATIENCE)) as connection:
            connection.request("POST", f"/{number}")
            return connection.getresponse().status

    with ThreadPoolExecutor(10) as clients:
        assert set(clients.map(request, range(REQUESTS))) == {204}
    server.terminate()
    assert server.wait(PATIENCE) == 0
    assert "Traceback" not in capfd.readouterr().err
    expected = list(range(-publishes_at_import, REQUESTS))
    held = stage.rig.take(len(expected))
    assert sorted(json.loads(each.body)["data"]["n"] for each in held) == expected
    stage.rig.ack(*held)
    stage.rig.assert_empty()
