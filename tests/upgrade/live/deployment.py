"""One queue, and the old and new processes that use it."""

import json
import subprocess
import sys
import uuid

from babelqueue import BabelQueue
from babelqueue.redrive import describe
from tests.support import wait_until
from tests.upgrade.live import program
from tests.upgrade.release import environment, python

SHORT_LEASE, LONG_LEASE = 4, 60


class Deployment:
    def __init__(self, setup, broker, queue, folder):
        self.setup, self.broker, self.queue, self.folder = setup, broker, queue, folder
        self.has_tiers = setup == "kafka-tiers"
        self.has_delays = setup != "kafka"
        self.headers = {} if setup == "laravel" else {"tenant": "acme"}
        self.store = broker.address if broker.server == "redis" else "sqlite:///claims.db"
        self.app = BabelQueue(self.url(LONG_LEASE), queue=queue)
        self._processes = []
        (folder / "journal").touch()

    def url(self, lease):
        tiers = f"&retry_tiers_ms={program.WAIT * 1000}&reinjector_group_id={self.queue}"
        partitions = "&partitions=2" * (self.broker.server == "kafka")
        return self.broker.url(lease) + partitions + tiers * self.has_tiers

    def command(self, version, *arguments):
        where = "--url", self.url(LONG_LEASE), "--queue", self.queue
        return python(version, "-m", "babelqueue", *arguments, *where, cwd=self.folder)

    def call(self, version, command, *arguments):
        arguments = command, self.url(LONG_LEASE), self.queue, *arguments
        return python(version, program.__file__, *arguments, cwd=self.folder)

    def publish(self, version, *messages):
        return self.call(version, "publish", json.dumps(messages)).split()

    def start_worker(self, version, lease=SHORT_LEASE, concurrency=4):
        return self._start(
            version,
            program.__file__,
            "work",
            self.url(lease),
            self.queue,
            self.store,
            str(concurrency),
        )

    def start_reinjector(self, version):
        if self.has_tiers:
            where = "--url", self.url(SHORT_LEASE), "--queue", self.queue
            self._start(version, "-m", "babelqueue", "reinject", *where)

    def stop(self, worker):
        worker.terminate()
        assert worker.wait() == 0

    def kill(self, worker):
        worker.kill()
        worker.wait()

    def flag(self, name):
        (path := self.folder / name).touch()
        return path

    def journal(self, event=None, id=None):
        lines = (self.folder / "journal").read_text().split("\n")[:-1]
        entries = map(json.loads, lines)
        return [it for it in entries if event in (None, it["event"]) and id in (None, it["id"])]

    def wait_for(self, event, ids):
        wait_until(lambda: set(ids) <= {it["id"] for it in self.journal(event)}, timeout=90)

    def dead_letters(self):
        with self.app.transport.admin.scan(self.app.dead_letter_queue_of(self.queue)) as scan:
            return {letter.id: letter for batch in scan for letter in map(describe, batch)}

    def wait_for_dead(self, ids):
        wait_until(lambda: set(ids) <= self.dead_letters().keys(), timeout=90)

    def close(self):
        for process in self._processes:
            self.kill(process)
        self.app.close()
        for log in sorted(self.folder.glob("*.log")):
            print(f"{log.name}:\n{log.read_text()[-3_000:]}")

    def _start(self, version, *arguments):
        with (self.folder / f"{len(self._processes)}-{version}.log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self.folder,
                env=environment(version),
                stdout=log,
                stderr=log,
            )
        self._processes.append(process)
        return process


def finished_envelope(kind):
    return kind, {"id": str(uuid.uuid4())}
