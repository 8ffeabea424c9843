"""A real server for the dashboard, a client that behaves as a browser, and messages to look at."""

import html
import http.client
import json
import re
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.cookies import SimpleCookie
from urllib.parse import urlencode, urljoin, urlsplit

import uvicorn

from tests.servers.base import LOOPBACK
from tests.support import wait_until

URN = "urn:shop:orders:created"
PRINTABLE_HOSTILE = "../a/..?x=1#<img src=x onerror=alert(1)>\"'`{{7*7}}&amp;%2F\\"
HOSTILE = f"{PRINTABLE_HOSTILE}</pre></title><script>alert(1)</script>\x00\r\x1b\u202e\udc80"


@contextmanager
def serving(make_app):
    """Gives the address. `make_app` takes the port."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
        config = uvicorn.Config(make_app(port), log_config=None, access_log=False, lifespan="off")
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield f"http://{LOOPBACK}:{port}/"
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


@dataclass
class Page:
    url: str
    status: int
    headers: http.client.HTTPMessage
    html: str

    @property
    def text(self):
        return " ".join(html.unescape(re.sub("<[^>]*>", "", self.html)).split())

    def addresses(self, page):
        """Of the links and buttons that lead to that page or action."""
        found = re.findall(rf'(?:href|action)="(\./{page}\?[^"]*)"', self.html)
        return list(map(html.unescape, found))


class Client:
    def __init__(self, base, cookies=None):
        self.base, self.cookies = base, {} if cookies is None else cookies

    def send(self, method, address, body=None, headers=None):
        url = urljoin(self.base, address)
        parts = urlsplit(url)
        cookie = "; ".join(f"{name}={value}" for name, value in self.cookies.items() if value)
        own = {"Cookie": cookie, "Content-Type": "application/x-www-form-urlencoded"}
        connection = http.client.HTTPConnection(parts.netloc, timeout=60)
        try:
            connection.request(method, f"{parts.path}?{parts.query}", body, own | (headers or {}))
            response = connection.getresponse()
            page = Page(url, response.status, response.headers, response.read().decode())
        finally:
            connection.close()
        for header in page.headers.get_all("set-cookie", ()):
            self.cookies.update({name: it.value for name, it in SimpleCookie(header).items()})
        return page

    def get(self, address=""):
        """Follows redirects, and refreshes an unfinished page as the dashboard's script does."""

        notice = {name: it for name, it in self.cookies.items() if name == "babelqueue_notice"}

        def finished():
            self.cookies |= notice  # A browser keeps showing it through refreshes.
            page = self.send("GET", address)
            is_reading = re.search(r'data-read="\d|>Counting<', page.html)
            is_working = re.search('data-key="(counting|running|down)"', page.html)
            return not (is_reading or is_working) and page

        page = wait_until(finished)
        return self.get(page.headers["location"]) if page.status in (302, 303) else page

    def post(self, address, headers=None, **fields):
        if "babelqueue_csrf" not in self.cookies:
            self.send("GET", "workers")
        form = {"csrf": self.cookies.get("babelqueue_csrf", "")} | fields
        return self.send("POST", address, urlencode(form, doseq=True), headers)

    def act(self, address, **fields):
        """The page that the action leads to."""
        response = self.post(address, **fields)
        assert response.status == 303, response.text
        return self.get(response.headers["location"])

    def confirm(self, question):
        (address,) = question.addresses("confirm")
        return self.act(address)


def envelope(id, data='{"n":1}', urn=URN, trace_id="trace", **more):
    """`data` is JSON text, so that it is stored exactly as given."""
    meta = {"id": id, "lang": "php", "schema_version": 1, "created_at": int(time.time() * 1000)}
    members = {"job": urn, "trace_id": trace_id, "meta": meta, "attempts": 0} | more
    return f'{json.dumps(members)[:-1]},"data":{data}}}'


def add_dead(app, error, count=1, queue=None, traceback="", **members):
    queue = queue or app.queue
    for n in range(count):
        block = {
            "reason": "failed",
            "error": error.replace("#N", str(n)),
            "exception": "ValueError",
            "traceback": traceback,
            "failed_at": int(time.time() * 1000),
            "original_queue": queue,
        }
        body = envelope(**{"id": f"dead-{time.time_ns()}"} | members, dead_letter=block)
        app.transport.publish(app.dead_letter_queue_of(queue), body)


@contextmanager
def working(app):
    """A worker on a thread, for the length of the block."""
    thread = threading.Thread(target=app.run, kwargs={"handle_signals": False}, daemon=True)
    thread.start()
    try:
        yield
    finally:
        app.stop()
        thread.join()
