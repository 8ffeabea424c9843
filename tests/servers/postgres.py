"""A real PostgreSQL server."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.servers.base import LOOPBACK, Server
from tests.servers.programs import find_program


def _newest_programs():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return (debian[-1] if debian else find_program("initdb", "postgresql")).parent


def unprivileged(*command):
    """PostgreSQL and PgBouncer refuse to run as root."""
    if os.geteuid() != 0:
        return list(command)
    group = pwd.getpwnam("nobody").pw_gid
    return ["setpriv", "--reuid=nobody", f"--regid={group}", "--clear-groups", *command]


def give_to_server(path):
    if os.geteuid() == 0:
        shutil.chown(path, "nobody")


class PostgresServer(Server):
    """Keeps its data across `restart`, and trusts every local client."""

    def __init__(self, directory):
        super().__init__(directory)
        self.programs = Path(os.environ.get("BABELQUEUE_TEST_POSTGRES_BIN") or _newest_programs())
        self.data = None

    @property
    def url(self):
        return f"postgresql://postgres@{LOOPBACK}:{self.port}/postgres"

    def command(self):
        options = ["-D", self.data, "-h", LOOPBACK, "-p", str(self.port), "-k", "", "-F"]
        return unprivileged(self.programs / "postgres", *options)

    def is_ready(self):
        return b"ready to accept connections" in self.log.read_bytes()

    def stop(self):
        if self.process is not None:
            # SIGTERM would wait for every client to leave.
            self.process.send_signal(signal.SIGINT)
        super().stop()

    def __enter__(self):
        # Not under `directory`, which another user may be unable to enter.
        self.data = tempfile.mkdtemp(prefix="postgres-data-")
        try:
            give_to_server(self.data)
            self._create_data()
            return super().__enter__()
        except BaseException:
            shutil.rmtree(self.data)
            raise

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self.data)

    def _create_data(self):
        options = ["-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        self._run("initdb", *options)

    def _run(self, program, *arguments):
        command = unprivileged(self.programs / program, "-D", self.data, *arguments)
        subprocess.run(command, cwd=self.data, check=True, stdout=subprocess.DEVNULL)


class PostgresStandby(PostgresServer):
    """A read-only server that follows `primary`."""

    def __init__(self, directory, primary):
        super().__init__(directory)
        self._primary = primary

    def is_ready(self):
        return b"ready to accept read" in self.log.read_bytes() or super().is_ready()

    def _create_data(self):
        self._run("pg_basebackup", "-d", self._primary.url, "-R", "-N", "--checkpoint=fast")


SERVER = PostgresServer
