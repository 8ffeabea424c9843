"""A real redis-server."""

from tests.servers.base import LOOPBACK, Server
from tests.servers.programs import find_program


class RedisServer(Server):
    """Keeps nothing across a restart, unless `extra_args` has "--appendonly", "yes"."""

    def __init__(self, directory, *extra_args):
        super().__init__(directory)
        self.extra_args = extra_args

    @property
    def url(self):
        return f"redis://{LOOPBACK}:{self.port}/0"

    def command(self):
        program = find_program("redis-server", "redis-server")
        options = ["--bind", LOOPBACK, "--port", self.port, "--save", ""]
        # Otherwise it ignores a SIGTERM that comes while it writes its first append-only file.
        options += ["--shutdown-on-sigterm", "force"]
        return [program, *map(str, [*options, *self.extra_args])]

    def is_ready(self):
        # The log, not PING, so that servers with TLS or passwords need nothing more.
        return b"ready to accept connections" in self.log.read_bytes().lower()


SERVER = RedisServer
