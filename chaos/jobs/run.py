"""One setup with jobs, from the first publish to the verdict."""

import json
import time
from contextlib import suppress

from babelqueue import BabelQueue
from babelqueue.exceptions import JobFailed
from chaos.jobs import audit
from chaos.jobs.evidence import Evidence, Outcome
from chaos.jobs.ledger import JobLedger
from chaos.jobs.watcher import Watcher
from chaos.jobs.workload import Kind, task_of
from chaos.run import Run


class JobsRun(Run):
    """Its `messages` are the tasks of `workload`."""

    clients, ledger_class = "chaos.jobs.clients", JobLedger
    _ticks_until = 0.0

    def start(self):
        super().start()
        setup = self.setup
        self._app = self.enter_context(BabelQueue(setup.url, queue=setup.queue, state=setup.state))
        self._watcher = self.enter_context(Watcher(self._app, self.directory))

    def _client_options(self):
        return {"state": self.setup.state}

    def _is_drained(self, transport):
        ledger = self.ledger
        if len(ledger.accepted) < self.messages:
            return False
        self._ticks_until = self._ticks_until or time.time()
        counts = transport.admin.count(self.setup.queue)
        if counts.ready or counts.delayed or counts.in_flight or any(audit.missing(self._so_far())):
            return False
        last_seen = (ledger.seen[job][-1:] for job in self._tracked(ledger.published))
        return all(seen and seen[0].state in audit.ENDED for seen in last_seen)

    def _read_dead_letter(self, body):
        return json.loads(body)["meta"]["id"]

    def _judge(self, letters, history):
        self._watcher.stop()
        runs, evidence = self.ledger.runs, self._so_far()
        jobs = self._tracked(self.ledger.published) | {
            it.id for it in runs if it.kind is Kind.TRACKED
        }
        evidence.dead = set(letters)
        evidence.outcomes = {job: self._outcome_of(job) for job in jobs}
        batches = {run.batch for run in runs if run.kind is Kind.THEN}
        evidence.batches = {batch: self._app.batch_handle(batch).status() for batch in batches}
        self.ledger.catch_up()
        return audit.figures_of(evidence), audit.problems_in(evidence)

    def _so_far(self):
        return Evidence(self.ledger, self.faults.history, self.setup, self._ticks_until)

    def _tracked(self, published):
        return {each.id for each in published if task_of(each.number)[0] is Kind.TRACKED}

    def _outcome_of(self, job):
        status = self._watcher.read(job)
        outcome = Outcome(status.state, status.attempts, status.error)
        if status.state == "succeeded":
            with suppress(JobFailed):
                outcome.result = self._app.job_handle(job).result(0)
        return outcome
