"""The processes under test: `python -m chaos.jobs.clients PROGRAM OPTIONS_AS_JSON`."""

import asyncio
import logging
import time
import uuid
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from babelqueue import BabelQueue, ConcurrencyLimit, JobCancelled, RateLimit, current_job
from babelqueue.core.middleware import Middleware
from babelqueue.envelope.extensions import extensions_of
from babelqueue.exceptions import TransportError
from chaos.clients import PUBLISH_LIMIT_FILE, PlannedError, main
from chaos.jobs import workload
from chaos.jobs.ledger import (
    Accepted,
    Cancelled,
    Cancelling,
    Ended,
    JobLedger,
    Published,
    Sending,
    Started,
)
from chaos.jobs.workload import Kind
from chaos.ledger import LedgerWriter

_CHECK_CANCELLATION_EVERY = 0.025


def produce(transport, queue, name, directory, state, numbers):
    """Do the tasks `range(*numbers)`, each until it succeeds. A restart resumes from the ledger."""
    app = BabelQueue(transport=transport, queue=queue, state=state)
    ledger, earlier = LedgerWriter(directory, name), JobLedger(directory, name)
    earlier.catch_up()
    for number in range(*numbers):
        while number >= Path(directory, PUBLISH_LIMIT_FILE).stat().st_size:
            time.sleep(0.02)
        if number not in earlier.accepted:
            _until_done(partial(_do_task, app, ledger, number))
            ledger.write(Accepted(time.time(), number))
    while True:
        time.sleep(60)  # It never exits, so any exit can be reported as a problem.


def _do_task(app, ledger, number):
    kind, part = workload.task_of(number)
    handle, is_cancelled = None, part.startswith("cancelled")
    if kind is Kind.TRACKED:
        delay = 0.5 if part == "cancelled waiting" else None
        message_id = app.publish(kind, {"n": number, "part": part}, track=True, delay=delay)
        handle = app.job_handle(message_id)
    elif kind is Kind.MEMBER:
        with app.batch(Kind.THEN, {"n": number, "part": ""}) as handle:
            for member in workload.MEMBERS:
                handle.add(kind, {"n": number, "part": member})
        is_cancelled = workload.is_batch_cancelled(number)
    elif kind is Kind.DEBOUNCED:
        for update in range(workload.UPDATES):
            # Without a delay, an update is likely to come while the one before it runs.
            options = {"debounce_key": str(number), "delay": 0.2 * (number % 2) or None}
            app.publish(kind, {"n": number, "part": str(update)}, **options)
    else:
        app.publish_many(
            kind, [{"n": number, "part": str(n)} for n in range(workload.LIMITED_JOBS)]
        )
    ledger.write(Published(time.time(), number, handle.id if handle else ""))
    if is_cancelled:
        time.sleep(0.05 if part == "cancelled running" else 0)
        ledger.write(Cancelling(time.time(), handle.id))
        answer = _until_done(handle.cancel)
        ledger.write(Cancelled(time.time(), handle.id, answer))


def _until_done(action):
    while True:
        try:
            return action()
        except TransportError as error:
            logging.warning("will try again: %s", error)
            time.sleep(0.1)


class _Witness(Middleware):
    """Sees jobs before their limits do, and ticks before they are sent."""

    def __init__(self, ledger):
        self._ledger = ledger

    def handling(self, call, data, proceed):
        return (yield from proceed(data | {"entered_at": time.time()}))

    def publishing(self, draft, encode):
        if draft.urn == Kind.TICK:
            ours = extensions_of(draft.meta)
            process = self._ledger.process
            self._ledger.write(
                Sending(time.time(), process, ours["schedule"], ours["scheduled_at"])
            )
        return encode(draft)


def work(transport, queue, name, directory, state, concurrency, handler_seconds, is_async):
    ledger = LedgerWriter(directory, name)

    @contextmanager
    def recorded(data):
        job, token = current_job(), uuid.uuid4().hex
        ended = extensions_of(job.meta).get("ended_batch")
        run = Started(
            *(time.time(), data["entered_at"], ledger.process, token, Kind(job.urn), job.id),
            number=round(job.scheduled_at.timestamp() * 1000) if job.scheduled_at else data["n"],
            part=data["part"],
            attempt=job.attempt,
            batch=job.batch.id if job.batch else "",
            counts=(ended and (ended["succeeded"], ended["failed"], ended["cancelled"])) or (),
        )
        ledger.write(run)
        has_returned = False
        try:
            yield run
            for member in workload.ADDED_BY.get(run.part, ()):
                job.batch.add(Kind.MEMBER, {"n": run.number, "part": member})
            if workload.fails(run.part, run.attempt):
                raise PlannedError
            has_returned = True
        finally:
            ledger.write(Ended(time.time(), token, has_returned))

    def handle(data):
        with recorded(data) as run:
            until = run.at + workload.seconds_of(run.kind, run.number, run.part)
            while time.time() < until:
                if current_job().is_cancelled:
                    raise JobCancelled
                time.sleep(_CHECK_CANCELLATION_EVERY)
        return run.run

    async def handle_on_loop(data):
        with recorded(data) as run:
            await asyncio.sleep(workload.seconds_of(run.kind, run.number, run.part))
        return run.run

    def key(kind):
        return lambda data: workload.key_of(kind, data["n"])

    rate = RateLimit(f"{workload.RATE}/{workload.WINDOW}s", key=key(Kind.RATE))
    slots = ConcurrencyLimit(workload.SLOTS, key=key(Kind.CONCURRENCY), lease=workload.SLOT_LEASE)
    by_kind = {
        Kind.TRACKED: {"track": True},
        Kind.RATE: {"limits": [rate]},
        Kind.CONCURRENCY: {"limits": [slots]},
    }
    options = {"concurrency": concurrency, "max_attempts": workload.MAX_ATTEMPTS}
    with BabelQueue(
        transport=transport, queue=queue, state=state, retry_backoff=0.2, **options
    ) as app:
        app.middlewares.add(_Witness(ledger))
        for kind in Kind:
            app.register(kind, handle_on_loop if is_async else handle, **by_kind.get(kind, {}))
        every = workload.SCHEDULES["interval"] / 1000
        for schedule, when in ("interval", {"every": every}), ("cron", {"cron": "* * * * * *"}):
            app.schedule(
                schedule, Kind.TICK, {"part": schedule}, missed="all", max_missed=1000, **when
            )
        app.run()


if __name__ == "__main__":
    main(produce, work)
