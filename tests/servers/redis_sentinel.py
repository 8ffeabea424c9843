"""A real primary and its replica, under three real Sentinels."""

from contextlib import ExitStack

from tests.servers.base import LOOPBACK
from tests.servers.redis_node import Node, hosts
from tests.support import wait_until

SERVICE = "main"
PASSWORD = "primary-secret"
SENTINEL_PASSWORD = "sentinel-secret"


class Sentinel(Node):
    def __init__(self, directory, primary, down_after, tls):
        super().__init__(directory, tls=tls, password=SENTINEL_PASSWORD)
        (self.directory / "sentinel.conf").write_text(
            f"sentinel monitor {SERVICE} {LOOPBACK} {primary.port} 2\n"
            f"sentinel auth-pass {SERVICE} {PASSWORD}\n"
            f"sentinel down-after-milliseconds {SERVICE} {down_after * 1000}\n"
            f"sentinel failover-timeout {SERVICE} 5000\n"
        )

    def command(self):
        program, *options = super().command()
        return [program, "sentinel.conf", *options, "--sentinel"]

    def is_ready(self):
        return b"+monitor" in self.log.read_bytes()

    def knows_everyone(self):
        state = self.client.execute_command("SENTINEL MASTER", SERVICE)
        replicas = self.client.sentinel_slaves(SERVICE)
        return state["num-other-sentinels"] == 2 and any(
            replica["master-link-status"] == "ok" for replica in replicas
        )


class RedisSentinel(ExitStack):
    """The Sentinels replace a primary that has been silent for `down_after` seconds."""

    def __init__(self, directory, down_after=30, tls=None):
        super().__init__()
        self._directory, self._down_after, self._tls = directory, down_after, tls

    @property
    def url(self):
        return (
            f"redis{'s' if self._tls else ''}+sentinel://:{PASSWORD}@{hosts(self.sentinels)}"
            f"/{SERVICE}/2?sentinel_password={SENTINEL_PASSWORD}"
        )

    def __enter__(self):
        with ExitStack() as starting:
            starting.push(self)
            self.primary = self._add_node("primary")
            self.replica = self._add_node("replica", "--replicaof", LOOPBACK, self.primary.port)
            wait_until(lambda: self.replica.client.info()["master_link_status"] == "up")
            self.sentinels = [self._add_sentinel(number) for number in range(3)]
            starting.pop_all()
        return self

    def wait_until_able_to_fail_over(self):
        wait_until(lambda: all(sentinel.knows_everyone() for sentinel in self.sentinels))

    def _add_node(self, name, *options):
        options += ("--repl-diskless-sync-delay", 0)
        node = Node(self._directory / name, *options, tls=self._tls, password=PASSWORD)
        return self.enter_context(node)

    def _add_sentinel(self, number):
        directory = self._directory / f"sentinel-{number}"
        return self.enter_context(Sentinel(directory, self.primary, self._down_after, self._tls))
