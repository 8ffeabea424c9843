"""A real rabbitmq-server, with an Erlang port mapper of its own."""

import os
import shutil
import subprocess

from tests.servers import unavailable
from tests.servers.base import LOOPBACK, Server, free_port
from tests.servers.programs import find_program
from tests.support import wait_until

_ERLANG_OPTIONS = (
    "+sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false "
    "-kernel inet_dist_use_interface {127,0,0,1}"
)


class RabbitMqServer(Server):
    """Keeps its messages across a restart. `settings` are lines of rabbitmq.conf."""

    start_timeout = 90
    schedulers = 1
    """Several spin while they wait for each other, so on a busy machine they start slowly."""

    def __init__(self, directory, *settings):
        super().__init__(directory)
        self.settings = settings
        self._mapper = None
        self.mapper_port = free_port()
        self.name = f"test{self.port}@localhost"

    @property
    def url(self):
        return f"amqp://guest:guest@{LOOPBACK}:{self.port}/"

    def command(self):
        home = self.directory
        settings = [f"listeners.tcp.1 = {LOOPBACK}:{self.port}", *self.settings]
        (home / "rabbitmq.conf").write_text("\n".join(settings) + "\n")
        options = f"+S {self.schedulers}:{self.schedulers} {_ERLANG_OPTIONS}"
        environment = {
            "HOME": home,
            "PATH": _search_path(),
            "ERL_EPMD_PORT": self.mapper_port,
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_DIST_PORT": free_port(),
            # Otherwise the settings of this machine's own node would apply.
            "RABBITMQ_CONF_ENV_FILE": home / "rabbitmq-env.conf",
            "RABBITMQ_CONFIG_FILE": home / "rabbitmq.conf",
            "RABBITMQ_ADVANCED_CONFIG_FILE": home / "advanced.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": home / "plugins",
            "RABBITMQ_MNESIA_BASE": home / "data",
            "RABBITMQ_LOG_BASE": home,
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": options,
            # The node starts a passing helper node, which must keep to loopback too.
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_AFLAGS": options,
            # With this the script becomes the node, so that stopping the process stops the node.
            "RABBITMQ_ALLOW_INPUT": "1",
            "RABBITMQ_SERVER_START_ARGS": "-noinput",
        }
        assignments = [f"{name}={value}" for name, value in environment.items()]
        return ["env", *assignments, _scripts() / "rabbitmq-server"]

    def start(self):
        self.start_mapper()
        super().start()

    def stop(self):
        super().stop()
        self.stop_mapper()

    def start_mapper(self):
        # Left to itself the node would start a mapper as a daemon, which would outlive the run.
        epmd = shutil.which("epmd", path=_search_path()) or unavailable(
            f"RabbitMQ needs Erlang's epmd, which is neither in {_installed()} nor on PATH"
        )
        self._mapper = subprocess.Popen(
            [epmd, "-address", LOOPBACK, "-port", str(self.mapper_port)]
        )

    def stop_mapper(self):
        if self._mapper:
            self._mapper.kill()
            self._mapper.wait()
            self._mapper = None

    def control(self, *arguments):
        """Run rabbitmqctl on this node, and return what it prints."""
        *environment, server = self.command()
        command = [*environment, server.with_name("rabbitmqctl"), *arguments]
        # A node serves clients a little before it takes commands.
        wait_until(lambda: "Server startup complete" in self.log.read_text(), self.start_timeout)
        return subprocess.run(command, check=True, capture_output=True).stdout

    def is_ready(self):
        # The port of a starting node can accept a connection before the node serves clients.
        return "started TCP listener" in self.log.read_text()


def _installed():
    return find_program("rabbitmq-server", "rabbitmq-server").parent


def _search_path():
    """Where Erlang's programs are: beside RabbitMQ's in a conda prefix, and otherwise on PATH."""
    return f"{_installed()}{os.pathsep}{os.environ['PATH']}"


def _scripts():
    """The folder of RabbitMQ's own scripts.

    What Debian puts on PATH are wrappers, which refuse an ordinary user and switch root to the
    user `rabbitmq`, who cannot enter the test's folder.
    """
    wrapped = _installed().parent / "lib/rabbitmq/bin"
    return wrapped if wrapped.is_dir() else _installed()


SERVER = RabbitMqServer
