"""Breaks each of the job features in the process that connects, for the chaos audit to catch."""

import os
import uuid

from babelqueue.core.limits import Limit
from babelqueue.jobs import debouncing
from babelqueue.jobs.batches import records as batch_records
from babelqueue.jobs.schedules import records as schedule_records
from babelqueue.jobs.schedules import scheduler
from babelqueue.jobs.tracking import cancelling
from babelqueue.jobs.tracking.tracker import Tracker
from babelqueue.transports.registry import transport_for


def connect(url):
    for each in (break_tracking, break_schedules, break_limits, break_debouncing, break_batches):
        each()
    return transport_for(url)


def break_tracking():
    """A failure is recorded as a success, and `cancel` only says that it has worked."""
    finish = Tracker.finish

    def finish_wrongly(self, runs):
        for run in runs:
            run.state = "succeeded" if run.state == "failed" else run.state
        finish(self, runs)

    Tracker.finish, cancelling.cancel = finish_wrongly, lambda *arguments: True


def break_schedules():
    """Each worker publishes the ticks by itself, under new ids, and leaves some out."""
    cursor_key, due_ticks = schedule_records.cursor_key, scheduler.due_ticks

    def leave_some_out(*arguments):
        due = due_ticks(*arguments)
        due.ticks[:] = [tick for tick in due.ticks if tick % 1000 != 500]
        return due

    schedule_records.cursor_key = lambda it: cursor_key(it)._replace(partition=str(os.getpid()))
    scheduler.due_ticks, scheduler.id_of = leave_some_out, lambda *_: str(uuid.uuid4())


def break_limits():
    """Each allows ten times too many."""
    init = Limit.__init__
    Limit.__init__ = lambda self, count, key, name: init(self, 10 * count, key, name)


def break_debouncing():
    """The last update is skipped like the others."""

    def skip_all(store, runs):
        for run in runs:
            if run.superseded_key:
                run.skip = "cancelled", "a newer message has its debounce_key"

    debouncing.skip_superseded = skip_all


def break_batches():
    """The members that members add are not waited for."""
    apply = batch_records.apply

    def forget_added(store, changes):
        for change in changes:
            change.ends = [(member, state, {}) for member, state, _ in change.ends]
        apply(store, changes)

    batch_records.apply = forget_added
