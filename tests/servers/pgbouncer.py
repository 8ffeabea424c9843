"""PgBouncer in transaction mode, in front of a PostgreSQL server of its own."""

import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.servers.base import LOOPBACK, Server
from tests.servers.postgres import PostgresServer, give_to_server, unprivileged
from tests.servers.programs import find_program

# In turn, so that two statements of one client seldom share a server's session.
_SETTINGS = """
[databases]
* = host={host} port={postgres_port} user=postgres
[pgbouncer]
listen_addr = {host}
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 5
max_client_conn = 500
server_round_robin = 1
server_login_retry = 1
"""


class PgBouncerServer(Server):
    def __init__(self, directory):
        super().__init__(directory)
        self.program = find_program("pgbouncer", "pgbouncer")

    @property
    def url(self):
        return f"postgresql://postgres@{LOOPBACK}:{self.port}/postgres"

    def command(self):
        return unprivileged(self.program, self._settings)

    def is_ready(self):
        socket.create_connection((LOOPBACK, self.port)).close()
        return True

    def __enter__(self):
        with ExitStack() as parts:
            postgres = parts.enter_context(PostgresServer(self.directory))
            # Not under `directory`, which another user may be unable to enter.
            folder = parts.enter_context(tempfile.TemporaryDirectory(prefix="pgbouncer-"))
            self._settings = Path(folder, "pgbouncer.ini")
            self._settings.write_text(
                _SETTINGS.format(host=LOOPBACK, port=self.port, postgres_port=postgres.port)
            )
            give_to_server(folder)
            give_to_server(self._settings)
            self.start()
            self._parts = parts.pop_all()
        return self

    def __exit__(self, *exc_info):
        self.stop()
        self._parts.close()

    def stop(self):
        if self.process is not None:
            self.process.kill()  # From 1.23, SIGTERM waits for every client to leave.
        super().stop()


SERVER = PgBouncerServer
