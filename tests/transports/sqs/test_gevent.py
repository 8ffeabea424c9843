"""With --preload, gunicorn imports the app first and lets gevent patch each worker afterwards."""

import json
import os
import socket
import ssl
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import Request, urlopen

import pytest

from tests.servers.base import LOOPBACK
from tests.servers.redis_node import make_tls
from tests.servers.sqs import url_for

WEB_APP = """
import os
import boto3, gevent
from babelqueue import BabelQueue

app = BabelQueue(os.environ["URL"], queue=os.environ["QUEUE"])
app.publish("urn:started", {"n": -1})

def web(environ, start_response):
    sends = [gevent.spawn(app.publish, "urn:requested", {"n": n}) for n in range(5)]
    gevent.joinall(sends, raise_error=True)
    start_response("200 OK", [])
    return []
"""


@pytest.fixture
def serve(stage):
    def serve(handler, tls=None):
        server = stage.enter_context(ThreadingHTTPServer((LOOPBACK, 0), handler))
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        stage.callback(server.shutdown)
        return f"{'https' if tls else 'http'}://{LOOPBACK}:{server.server_port}"

    return serve


@pytest.fixture
def like_aws(serve, broker, queue, tmp_path):
    """The environment of a process that reaches SQS over TLS, and must fetch its credentials."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            time.sleep(0.1)  # so that other greenlets run meanwhile
            keys = dict.fromkeys(["AccessKeyId", "SecretAccessKey", "Token"], "testing")
            self.answer(json.dumps(keys | {"Expiration": "2999-01-01T00:00:00Z"}).encode())

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            with urlopen(Request(broker.address, body, dict(self.headers))) as answer:
                self.answer(answer.read())

        def answer(self, body):
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    ca, own = make_tls(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(own)
    return {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name} | {
        "URL": url_for(serve(Handler, tls)),
        "QUEUE": queue,
        "AWS_CA_BUNDLE": str(ca),
        "AWS_CONTAINER_CREDENTIALS_FULL_URI": serve(Handler),
    }


@pytest.mark.parametrize("options", [[], ["--preload"]], ids=["plain", "preload"])
def test_greenlets_publish_under_gunicorn(stage, like_aws, tmp_path, options):
    (tmp_path / "shop.py").write_text(WEB_APP)
    listener = stage.enter_context(socket.create_server((LOOPBACK, 0)))
    command = [sys.executable, "-m", "gunicorn", "-k", "gevent", "--graceful-timeout", "1"]
    gunicorn = subprocess.Popen(
        [*command, "-b", f"fd://{listener.fileno()}", *options, "shop:web"],
        cwd=tmp_path,
        env=like_aws | {"HOME": str(tmp_path)},
        pass_fds=[listener.fileno()],
    )
    stage.enter_context(gunicorn)
    stage.callback(gunicorn.terminate)
    urlopen(f"http://{LOOPBACK}:{listener.getsockname()[1]}", timeout=25).close()
    assert stage.take_numbers(6) == [-1, 0, 1, 2, 3, 4]
