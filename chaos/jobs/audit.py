"""Checks the evidence against each feature's page in docs/.

Each check yields what is wrong, with the number or id that it is wrong about.
"""

from bisect import bisect_left
from collections import defaultdict
from itertools import pairwise
from operator import attrgetter

from chaos.jobs import workload
from chaos.jobs.workload import Kind, key_of, task_of

ENDED = ("succeeded", "failed", "cancelled")
_STAGES = {"unknown": 0, "queued": 1, "running": 2, "retrying": 2} | dict.fromkeys(ENDED, 3)
_LEASE_LEFT_AT_START = 1 / 3
"""A job starts in a slot only while this much of the slot's lease is left."""


def problems_in(evidence):
    found = defaultdict(set)
    for check in (
        statuses,
        status_changes,
        cancellations,
        ticks,
        limits,
        missing,
        batches,
        repeats,
    ):
        for what, which in check(evidence):
            found[what].add(which)
    return [f"{len(all):,} {what}, such as {sorted(all)[:3]}" for what, all in found.items()]


def figures_of(evidence):
    ledger, states = evidence.ledger, [each.state for each in evidence.outcomes.values()]
    sent = {(each.schedule, each.tick) for each in ledger.sendings}
    updates = ledger.runs_by(Kind.DEBOUNCED, attrgetter("number", "part"))
    thens = ledger.runs_by(Kind.THEN, attrgetter("batch"))
    return {
        "faults": len(evidence.history),
        "accepted": len(ledger.accepted),
        "lost or altered": len(set(missing(evidence))) + sum(it not in ENDED for it in states),
        "repeated": len(ledger.runs) - len({(run.id, run.attempt) for run in ledger.runs}),
        "tracked": len(states),
        "cancelled": states.count("cancelled"),
        "ticks": len(sent),
        "ticks tried again": len(ledger.sendings) - len(sent),
        "limited runs": sum(run.kind in (Kind.RATE, Kind.CONCURRENCY) for run in ledger.runs),
        "updates skipped": workload.UPDATES * len(_tasks(ledger, Kind.DEBOUNCED)) - len(updates),
        "batches": len(thens),
        "`then` repeated": sum(map(len, thens.values())) - len(thens),
    }


def statuses(evidence):
    ledger = evidence.ledger
    runs_of = ledger.runs_by(Kind.TRACKED, attrgetter("id"))
    for job, outcome in evidence.outcomes.items():
        runs, state = runs_of[job], outcome.state
        returned = [run for run in runs if ledger.has_returned(run)]
        if state not in ENDED:
            yield "tracked jobs never ended", job
        elif state == "succeeded":
            if (outcome.result, outcome.attempts) not in [(it.run, it.attempt) for it in returned]:
                yield "succeeded without a run that gave that result", job
        elif not all(map(evidence.was_struck, returned)):
            yield "returned, but did not succeed", job
        elif state == "cancelled" and job not in ledger.cancelling:
            yield "were cancelled unasked", job
        elif state == "failed":
            is_spent = any(run.attempt >= workload.MAX_ATTEMPTS for run in runs)
            if not (is_spent and job in evidence.dead and "PlannedError" in (outcome.error or "")):
                yield "failed without their attempts, error or dead letter", job
        if job in evidence.dead and state != "failed":
            yield "are dead letters, but have not failed", job


def status_changes(evidence):
    runs_of = evidence.ledger.runs_by(Kind.TRACKED, attrgetter("id"))
    for job, seen in evidence.ledger.seen.items():
        for before, after in pairwise(seen):
            if before.state == "succeeded":
                is_sound = False
            elif before.state in ENDED:
                # A failed job is run again if its worker dies before the dead letter is written,
                # and one that is cancelled while its worker is frozen may still return.
                is_struck = any(evidence.was_struck(run, after.at) for run in runs_of[job])
                is_sound = is_struck and _STAGES[after.state] >= _STAGES["running"]
            else:
                is_sound = _STAGES[after.state] >= _STAGES[before.state]
                is_sound = is_sound or evidence.store_crashed(before.at, after.at)
            if not is_sound:
                yield "statuses went backwards", f"{job}: {before.state}, {after.state}"
        succeeded_at = [each.at for each in seen if each.state == "succeeded"]
        if succeeded_at and any(run.entered_at > succeeded_at[0] for run in runs_of[job]):
            yield "ran after they had succeeded", job


def cancellations(evidence):
    ledger = evidence.ledger
    runs_of = ledger.runs_by(Kind.TRACKED, attrgetter("id"))
    runs_of |= ledger.runs_by(Kind.MEMBER, attrgetter("batch"))
    for which, cancelled in ledger.cancelled.items():
        if cancelled.answer and any(run.entered_at > cancelled.at for run in runs_of[which]):
            yield "started after they were cancelled", which
        outcome = evidence.outcomes.get(which)
        if outcome and outcome.state == ("failed" if cancelled.answer else "cancelled"):
            yield "ended otherwise than cancel() said", which


def ticks(evidence):
    ledger, causes, sendings = evidence.ledger, evidence.causes, defaultdict(list)
    for tick, runs in ledger.runs_by(Kind.TICK, attrgetter("part", "number")).items():
        if len({run.id for run in runs}) > 1:
            yield "ticks had several ids", tick
        if tick[1] % workload.SCHEDULES[tick[0]] or runs[0].at < tick[1] / 1000 - 0.1:
            yield "ticks came at the wrong time", tick
    for sending in sorted(ledger.sendings, key=attrgetter("at")):
        sendings[sending.schedule, sending.tick].append(sending)
    for tick, attempts in sendings.items():
        for earlier, later in pairwise(attempts):
            # The later one may be the worker that claimed it first, and was then frozen.
            if not (
                causes.on_process(earlier.process, earlier.at, later.at)
                or causes.on_process(later.process, earlier.at, earlier.at)
            ):
                yield "ticks were published again without cause", tick


def limits(evidence):
    def runs_by_key(kind):
        return evidence.ledger.runs_by(kind, lambda run: key_of(kind, run.number)).items()

    for key, runs in runs_by_key(Kind.RATE):
        times = [run.at for run in runs]
        for start in (run.entered_at for run in runs):
            end = start + workload.WINDOW
            within = runs[bisect_left(times, start) : bisect_left(times, end)]
            is_passed = sum(run.entered_at >= start for run in within) > workload.RATE
            if is_passed and not evidence.store_crashed(start, end):
                yield "rate limits were passed", key
    for kind, slots, lease, what in (
        (Kind.CONCURRENCY, workload.SLOTS, workload.SLOT_LEASE, "concurrency limits were passed"),
        (Kind.DEBOUNCED, 1, workload.DEBOUNCE_LEASE, "debounced keys ran twice at once"),
    ):
        for key, runs in runs_by_key(kind):
            spans = [(run.at, _holds_until(evidence, run, lease)) for run in runs]
            if any(sum(a <= start < b for a, b in spans) > slots for start, _ in spans):
                yield what, key


def _holds_until(evidence, run, lease):
    """A worker that was frozen or cut off keeps its slot only while the lease lasts."""
    end = evidence.end_of(run)
    faults = evidence.causes.on_process(run.process, run.entered_at, end)
    if any(not evidence.causes.kind_of(each).startswith("kill") for each in faults):
        return min(end, run.entered_at + lease * _LEASE_LEFT_AT_START)
    return end


def missing(evidence):
    """What has yet to happen, as far as the ledger can tell. A run goes on while there is any."""
    ledger = evidence.ledger
    done = {(it.kind, it.number, it.part) for it in ledger.runs if ledger.has_returned(it)}
    for kind in (Kind.RATE, Kind.CONCURRENCY):
        for number in _tasks(ledger, kind):
            if any((kind, number, str(n)) not in done for n in range(workload.LIMITED_JOBS)):
                yield "limited jobs never ran", number
    for number in _tasks(ledger, Kind.DEBOUNCED):
        if (Kind.DEBOUNCED, number, str(workload.UPDATES - 1)) not in done:
            yield "last updates never ran", number
    announced = {run.batch for run in ledger.runs if run.kind is Kind.THEN}
    for each in ledger.published:
        if task_of(each.number)[0] is Kind.MEMBER and each.id not in announced:
            yield "batches never published their `then`", each.id
    for schedule, interval in workload.SCHEDULES.items():
        known = [each.tick for each in ledger.sendings if each.schedule == schedule]
        last = int(evidence.ticks_until * 1000) // interval * interval
        for tick in range(min(known, default=last), last + 1, interval):
            if (Kind.TICK, tick, schedule) not in done:
                yield "ticks never ran", (schedule, tick)


def batches(evidence):
    ledger = evidence.ledger
    members_of = ledger.runs_by(Kind.MEMBER, attrgetter("batch"))
    for batch, thens in ledger.runs_by(Kind.THEN, attrgetter("batch")).items():
        first, status = thens[0], evidence.batches[batch]
        if len({run.id for run in thens}) > 1:
            yield "batches' `then` had several ids", batch
        ended = [run for run in members_of[batch] if evidence.end_of(run) <= first.at]
        returned = {run.part for run in ended if ledger.has_returned(run)}
        spent = {run.part for run in ended if run.attempt >= workload.MAX_ATTEMPTS} - returned
        succeeded, failed, _ = counts = first.counts
        if batch in ledger.cancelling:
            # Each member that succeeded has added its own, though the ledger cannot say which did.
            total = sum(counts) - len(workload.MEMBERS)
            added = sum(len(workload.ADDED_BY.get(part, ())) for part in returned)
            is_right = succeeded <= len(returned) and failed <= len(spent) and 0 <= total <= added
        else:
            is_right = counts == (len(workload.ALL_MEMBERS) - 1, 1, 0)
            if returned | spent != set(workload.ALL_MEMBERS):
                yield "batches' `then` came before their members had ended", batch
        if not is_right or {run.counts for run in thens} != {counts}:
            yield "batches' `then` had the wrong counts", batch
        stored = status.succeeded, status.failed, status.cancelled
        if stored != counts or status.pending or status.state not in ("finishing", "finished"):
            yield "batches' status differs from their `then`", batch


def repeats(evidence):
    """The run of plain messages bounds how many a fault may cause. This only asks for a fault."""
    alike = defaultdict(list)
    for run in sorted(evidence.ledger.runs, key=attrgetter("at")):
        alike[run.id, run.attempt].append(run)
    for (message_id, _), runs in alike.items():
        for earlier, later in pairwise(runs):
            if not evidence.causes.on_any_process(earlier.entered_at, later.at):
                yield "ran again without cause", message_id


def _tasks(ledger, kind):
    return {number for number in ledger.accepted if task_of(number)[0] is kind}
