"""One headless browser for the whole run, which tests drive over its debugging port."""

import os
import shutil
from urllib.request import ProxyHandler, build_opener

from tests.servers import unavailable
from tests.servers.base import LOOPBACK, Server

_OFFLINE = (
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {LOOPBACK}",
)


class Chromium(Server):
    start_timeout = 60

    @property
    def url(self):
        return f"http://{LOOPBACK}:{self.port}"

    def command(self):
        if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
            unavailable("chromium is not installed")
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0
        return [
            *(program, "--headless", "--disable-gpu", "--no-first-run", "--disable-dev-shm-usage"),
            *_OFFLINE,
            *(["--no-sandbox"] if is_root else []),
            f"--user-data-dir={self.directory / 'profile'}",
            f"--remote-debugging-port={self.port}",
        ]

    def is_ready(self):
        with build_opener(ProxyHandler({})).open(f"{self.url}/json/version", timeout=5):
            return True


SERVER = Chromium
