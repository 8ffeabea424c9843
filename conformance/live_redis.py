"""The Redis server that the cases of the Redis binding run on."""

import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import redis

from conformance.case import Failed, Skipped

_LOOPBACK = "127.0.0.1"
_START_TIMEOUT = 30


class LiveRedis(ExitStack):
    """The server at `url`, or else one that is started on first use and stopped on exit."""

    def __init__(self, url: str | None, required: bool) -> None:
        super().__init__()
        self._url = url
        self._required = required

    def client(self) -> redis.Redis:
        if isinstance(self._connection, str):
            raise (Failed if self._required else Skipped)(self._connection)
        return self._connection

    @cached_property
    def _connection(self) -> redis.Redis | str:
        """A client, or why there is none."""
        if not self._url and not shutil.which("redis-server"):
            return "redis-server is not installed; install it, or give --redis URL"
        try:
            client = redis.Redis.from_url(self._url or self._start(), socket_timeout=10)
            self.callback(client.close)
            client.ping()
        except (redis.RedisError, ValueError) as error:
            return f"Redis cannot be reached: {error}"
        return client

    def _start(self) -> str:
        with socket.create_server((_LOOPBACK, 0)) as probe:
            port = probe.getsockname()[1]
        folder = self.enter_context(tempfile.TemporaryDirectory())
        log = Path(folder, "redis.log")
        command = ["redis-server", "--bind", _LOOPBACK, "--port", str(port), "--save", ""]
        with log.open("wb") as output:
            server = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
        self.callback(server.wait)
        self.callback(server.kill)
        deadline = time.monotonic() + _START_TIMEOUT
        while b"ready to accept connections" not in log.read_bytes().lower():
            if server.poll() is not None or time.monotonic() > deadline:
                raise redis.ConnectionError(f"redis-server did not start: {log.read_text()[-500:]}")
            time.sleep(0.02)
        return f"redis://{_LOOPBACK}:{port}/0"
