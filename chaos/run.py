"""One setup, with its processes, from the first publish to the verdict."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import msgspec
from msgspec import Struct

from babelqueue.transports.registry import transport_for
from chaos.audit import Audit, DeadLetter
from chaos.clients import PUBLISH_LIMIT_FILE
from chaos.faults import Faults
from chaos.ledger import Ledger
from chaos.processes import Process

PRODUCERS = 2
WORKERS = [
    {"concurrency": 1, "handler_seconds": 0, "is_async": False},
    {"concurrency": 8, "handler_seconds": 0.002, "is_async": False},
    {"concurrency": 32, "handler_seconds": 0.02, "is_async": True},
]
MAX_PREFETCH = 1_000
REINJECTOR_BATCH = 2_000
REAL_TRANSPORT = "babelqueue.transports.registry:transport_for"
START_SECONDS = 60
LONGEST_GAP = 8.0
"""The next fault comes after this many seconds, even if nothing has recovered from the last."""


class Verdict(Struct):
    figures: dict[str, int]
    problems: list[str]


class Run(ExitStack):
    """`connect` is the import path of a transport factory. A longer stall fails the run."""

    clients, ledger_class, faults_class = "chaos.clients", Ledger, Faults

    def __init__(self, setup, messages, connect=REAL_TRANSPORT, stall_seconds=60):
        super().__init__()
        self.setup, self.messages, self.directory = setup, messages, setup.directory
        self.ledger = self.ledger_class(self.directory)
        self._connect, self._stall_seconds = connect, stall_seconds
        self.publish_limit, self._limit_lock = 0, threading.Lock()
        self._started_at = time.monotonic()

    def start(self):
        self.enter_context(self.setup).start()
        (self.directory / PUBLISH_LIMIT_FILE).touch()
        self.producers = [
            self._program(f"producer{n}", "produce", 0, numbers=[n, self.messages, PRODUCERS])
            for n in range(PRODUCERS)
        ]
        self.workers = [
            self._program(f"worker{n}", "work", self._may_repeat(options), **options)
            for n, options in enumerate(WORKERS)
        ]
        self.consumers = list(self.workers)
        if self.setup.has_reinjector:
            command = [
                "babelqueue",
                "reinject",
                "--url",
                self.setup.url,
                "--queue",
                self.setup.queue,
            ]
            self.consumers.append(self._process("reinjector", command, REINJECTOR_BATCH))
        self.faults = self.faults_class(self.setup, self.producers, self.consumers)

    def allow_publishing(self, count):
        with self._limit_lock:
            self.publish_limit = max(min(round(count), self.messages), self.publish_limit)
            os.truncate(self.directory / PUBLISH_LIMIT_FILE, self.publish_limit)

    def inject_faults(self, count, seed):
        """Each fault waits for its share of the messages, so that it meets work in progress."""
        share = self.messages / (count + 1)
        with ThreadPoolExecutor(max(count, 1)) as pool:
            under_way = []
            for done, (fault, draw, at_once) in enumerate(self.faults.plan(count, seed)):
                under_way.append(self._inject(pool, fault, draw, done, share, at_once))
            for each in under_way:
                each.result()

    def finish(self):
        self.allow_publishing(self.messages)
        self._wait_for_runs(1, START_SECONDS)
        with transport_for(self.setup.url) as transport:
            problems = self._wait_for_the_end(transport)
            for process in self.producers:
                process.check()
            for process in self.consumers:
                process.stop()
            letters = self._dead_letters(transport)
        self.ledger.catch_up()
        history = self.faults.history
        (self.directory / "faults.json").write_bytes(msgspec.json.encode(history))
        figures, findings = self._judge(letters, history)
        problems += findings
        for process in self.producers + self.consumers:
            problems += process.problems
        seconds = round(time.monotonic() - self._started_at)
        return Verdict(figures | {"seconds": seconds}, problems)

    def _inject(self, pool, fault, draw, done, share, at_once):
        self.allow_publishing((done + 2) * share)
        if not done:
            self._wait_for_runs(share / 2, START_SECONDS)
        elif not at_once:
            self._wait_for_runs((done + 0.5) * share, LONGEST_GAP)
        time.sleep(draw / 5)
        return pool.submit(fault, draw)

    def _judge(self, letters, history):
        audit = Audit(self.ledger, letters, history, self.setup)
        return audit.figures(), audit.problems()

    def _wait_for_runs(self, count, seconds):
        deadline = time.monotonic() + seconds
        while len(self.ledger.handled) < count and time.monotonic() < deadline:
            time.sleep(0.05)
            self.ledger.catch_up()

    def _wait_for_the_end(self, transport):
        ledger, progress, progress_at = self.ledger, None, 0.0
        while all(process.is_running() for process in self.producers + self.consumers):
            time.sleep(0.5)
            is_busy = ledger.catch_up()
            if progress != (progress := ledger.progress()):
                progress_at = time.monotonic()
            if not is_busy and self._is_drained(transport):
                break
            if time.monotonic() - progress_at > self._stall_seconds:
                counts = transport.admin.count(self.setup.queue)
                return [f"nothing new was handled for {self._stall_seconds} s, with {counts}"]
        return []

    def _is_drained(self, transport):
        """The queue must be empty too, or repeats that are still to come would go uncounted."""
        ledger = self.ledger
        if len(ledger.accepted) < self.messages:
            return False
        counts = transport.admin.count(self.setup.queue)
        if counts.ready or counts.delayed or counts.in_flight:
            return False
        dead = {letter.number for letter in self._dead_letters(transport)}
        return ledger.accepted <= ledger.handled | dead and not ledger.catch_up()

    def _dead_letters(self, transport):
        with transport.admin.scan(transport.dead_letter_queue(self.setup.queue)) as scan:
            return [self._read_dead_letter(each.body) for batch in scan for each in batch]

    def _read_dead_letter(self, body):
        return DeadLetter.read(body)

    def _client_options(self):
        return {}

    def _may_repeat(self, worker):
        concurrency, seconds = worker["concurrency"], worker["handler_seconds"]
        prefetched = concurrency * self.setup.seconds_at_risk / seconds if seconds else MAX_PREFETCH
        return concurrency + min(round(prefetched), MAX_PREFETCH)

    def _program(self, name, program, may_repeat, **options):
        options |= {"name": name, "directory": str(self.directory)} | self._client_options()
        options |= {"url": self.setup.url, "queue": self.setup.queue, "connect": self._connect}
        return self._process(name, [self.clients, program, json.dumps(options)], may_repeat)

    def _process(self, name, arguments, may_repeat):
        return self.enter_context(Process(name, arguments, self.directory, may_repeat))


def under_faults(setup, messages, faults, seed, **options):
    with setup.run_class(setup, messages, **options) as run:
        run.start()
        run.inject_faults(faults, seed)
        return run.finish()
