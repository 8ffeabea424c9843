"""One queue on one broker, with the apps, threads and processes that a test puts on it."""

import json
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path

import pytest

from babelqueue import BabelQueue
from babelqueue.testing.contract.rig import PATIENCE, Rig
from babelqueue.transports.registry import transport_for
from tests.contract.brokers import BROKERS
from tests.contract.programs import URN
from tests.support import QUICK_RETRIES, wait_until

PROGRAMS = Path(__file__).with_name("programs.py")


def only_on(names):
    return pytest.mark.parametrize("broker_class", names, indirect=True)


across_processes = only_on([name for name, kind in BROKERS.items() if kind.spans_processes])
over_a_network = only_on([name for name, kind in BROKERS.items() if kind.server])


def fail(data):
    raise RuntimeError("the handler failed")


def assert_idle():
    """No thread of this process spins."""
    before = time.process_time()
    time.sleep(2)
    assert time.process_time() - before < 0.3


class Stage(ExitStack):
    def __init__(self, broker, queue, lease, directory):
        super().__init__()
        self.broker, self.queue, self.directory = broker, queue, directory
        self.url = broker.url(lease)
        broker.create_queue(queue)
        self.transport = self.enter_context(transport_for(self.url))
        self.rig = self.rig_on(self.transport)
        self.dead = self.rig.dead_letters()
        self.publisher = self.app()

    def rig_on(self, transport):
        rig = Rig(transport, self.queue, self.broker)
        self.callback(rig.close)
        return rig

    def app(self, handler=None, *, url=None, **options):
        """An app on this queue. With `url`, it has connections of its own."""
        transport = self.enter_context(transport_for(url)) if url else self.transport
        app = BabelQueue(transport=transport, queue=self.queue, **QUICK_RETRIES | options)
        if handler:
            app.register(URN, handler)
        return app

    def publish(self, *numbers):
        return self.publisher.publish_many(URN, [{"n": n} for n in numbers])

    def work(self, handler=None, **options):
        """Run a worker on a thread until the test ends. Returns a function that ends it sooner."""
        return self.run(self.app(handler, **options))

    def run(self, app, queues=None, **options):
        outcome = Future()

        def run():
            try:
                outcome.set_result(app.run(queues, **options))
            except BaseException as error:
                outcome.set_exception(error)

        def stop():
            app.stop()
            outcome.result(PATIENCE)

        threading.Thread(target=run, daemon=True).start()
        self.callback(stop)
        return stop

    def gate(self):
        """An event that holds handlers up. It is set, at the latest, when the test ends."""
        gate = threading.Event()
        self.callback(gate.set)
        return gate

    def work_with_a_gate(self, held_up):
        """Run a worker that holds one `n` up. Returns its handler, what started, and the gate."""
        started = []

        def handler(data):
            started.append(data["n"])
            if data["n"] == held_up:
                gate.wait()

        self.work(handler)
        gate = self.gate()
        return handler, started, gate

    def spawn(self, program, **options):
        """Run a function of programs.py in a process of its own."""
        settings = json.dumps(
            {"broker_url": self.url, "queue": self.queue, **QUICK_RETRIES, **options}
        )
        command = [sys.executable, PROGRAMS, program, settings]
        process = self.enter_context(subprocess.Popen(command, cwd=self.directory))
        self.callback(process.kill)
        return process

    def journal(self, event):
        """The values that spawned workers have noted under `event`."""
        path = self.directory / f"{event}.journal"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def open_gate_of_spawned_workers(self):
        (self.directory / "gate").touch()

    def take_numbers(self, count):
        return sorted(json.loads(held.body)["data"]["n"] for held in self.rig.take(count))

    def dead_letter(self):
        return json.loads(self.dead_body())

    def dead_body(self):
        held = self.dead.take_one()
        self.dead.ack(held)  # On Kafka, the group's next member would wait for it.
        return held.body

    def assert_consumes(self, handled):
        """A worker that appends to `handled` is alive and takes a new message."""
        self.publish("alive")
        wait_until(lambda: {"n": "alive"} in handled, timeout=60)
