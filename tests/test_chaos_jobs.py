"""The short form of `make chaos` for jobs, and proof that it notices each feature breaking."""

import pytest

from babelqueue import BatchStatus
from chaos.faults import ON_PROCESSES, Fault
from chaos.jobs import audit, workload
from chaos.jobs.evidence import Evidence, Outcome
from chaos.jobs.ledger import Cancelling, Ended, JobLedger, Seen, Sending, Started
from chaos.jobs.setups import JOB_SETUPS
from chaos.jobs.workload import Kind
from chaos.run import under_faults
from chaos.setups import LONG_LEASE


def test_without_faults_nothing_is_repeated(tmp_path):
    verdict = under_faults(JOB_SETUPS["jobs-sqlite"](tmp_path, LONG_LEASE), 80, 0, 1)
    assert verdict.problems == []
    figures = [verdict.figures[name] for name in ("tracked", "limited runs", "batches")]
    assert figures == [48, 96, 8]
    assert verdict.figures["ticks tried again"] == verdict.figures["`then` repeated"] == 0


def test_each_feature_holds_when_processes_are_killed_and_frozen(tmp_path):
    setup = JOB_SETUPS["jobs-postgres"](tmp_path, lease=3)
    setup.faults = ON_PROCESSES
    verdict = under_faults(setup, 80, 4, 1)
    assert verdict.problems == []
    assert verdict.figures["faults"] == 4


def test_a_broken_version_of_each_feature_is_caught(tmp_path):
    setup, connect = JOB_SETUPS["jobs-redis"](tmp_path, LONG_LEASE), "tests.broken_jobs:connect"
    verdict = under_faults(setup, 120, 0, 1, connect=connect, stall_seconds=4)
    found = {problem.partition(" ")[2].partition(", such")[0] for problem in verdict.problems}
    assert found >= {
        "succeeded without a run that gave that result",
        "are dead letters, but have not failed",
        "started after they were cancelled",
        "ticks had several ids",
        "ticks were published again without cause",
        "ticks never ran",
        "rate limits were passed",
        "concurrency limits were passed",
        "last updates never ran",
        "batches' `then` had the wrong counts",
    }


@pytest.fixture
def findings(tmp_path):
    def find(check, entries, faults=(), setup="jobs-redis", **known):
        ledger = JobLedger(tmp_path)
        for entry in entries:
            ledger.add(entry)
        evidence = Evidence(ledger, list(faults), JOB_SETUPS[setup], 0, **known)
        return sorted({what for what, _ in check(evidence)})

    return find


def ran(kind, start, end, process="worker", part="", attempt=1, has_returned=True, **more):
    run = f"{process} {part} {start}"
    started = Started(start, start, process, run, kind, "id", 0, part, attempt, "batch", **more)
    return [started, Ended(end, run, has_returned)]


def fault(kind, start, end, victim="worker"):
    return Fault(kind, {victim: 1}, start, end)


@pytest.mark.parametrize(
    ("states", "faults", "is_sound"),
    [
        ("unknown queued running retrying running succeeded", [], True),
        ("running queued", [fault("cut", 100, 102)], False),
        ("running queued", [fault("crash", 100, 102)], False),
        ("succeeded running", [fault("kill", 100, 101)], False),
        ("failed running", [], False),
        ("failed running", [fault("kill", 100, 101, "another")], False),
        ("failed running", [fault("kill", 100, 101)], True),
        ("cancelled queued", [fault("kill", 100, 101)], False),
    ],
)
def test_a_status_may_not_go_backwards(findings, states, faults, is_sound):
    seen = [Seen(100 + n, "id", state) for n, state in enumerate(states.split())]
    found = findings(audit.status_changes, ran(Kind.TRACKED, 99, 100) + seen, faults)
    assert found == ([] if is_sound else ["statuses went backwards"])


def test_a_job_that_returned_has_succeeded_unless_its_worker_was_struck(findings):
    entries, outcomes = (
        [*ran(Kind.TRACKED, 99, 100), Cancelling(99, "id")],
        {"id": Outcome("cancelled")},
    )
    assert findings(audit.statuses, entries, outcomes=outcomes) == ["returned, but did not succeed"]
    assert findings(audit.statuses, entries, [fault("kill", 100, 101)], outcomes=outcomes) == []


@pytest.mark.parametrize(("victim", "is_excused"), [("worker", True), ("bystander", False)])
def test_a_tick_is_repeated_only_by_a_fault_on_a_worker_that_sent_it(findings, victim, is_excused):
    entries = [Sending(100, "worker", "cron", 100_000), Sending(105, "other", "cron", 100_000)]
    found = findings(audit.ticks, entries, [fault("kill", 100, 101, victim)])
    assert found == ([] if is_excused else ["ticks were published again without cause"])


def test_a_rate_is_checked_in_windows_that_start_anywhere(findings):
    def burst(at, count):
        return [each for n in range(count) for each in ran(Kind.RATE, at + n / 1000, at + 1)]

    assert findings(audit.limits, burst(100.9, workload.RATE) + burst(101.95, workload.RATE)) == []
    assert findings(audit.limits, burst(100.9, workload.RATE) + burst(101.8, 1)) == [
        "rate limits were passed"
    ]


@pytest.mark.parametrize(
    ("third_at", "victim", "is_excused"),
    [(104, "worker", True), (100.5, "worker", False), (104, "bystander", False)],
)
def test_a_slot_is_lost_only_by_its_own_holder_and_only_past_the_lease(
    findings, third_at, victim, is_excused
):
    entries = ran(Kind.CONCURRENCY, 100, 108) + ran(Kind.CONCURRENCY, 100, 108, "second")
    entries += ran(Kind.CONCURRENCY, third_at, third_at + 0.1, "third")
    found = findings(audit.limits, entries, [fault("freeze", 100.1, 107, victim)])
    assert found == ([] if is_excused else ["concurrency limits were passed"])


@pytest.mark.parametrize("last_end", [101, 103])
def test_a_then_may_not_come_before_the_last_member_has_ended(findings, last_end):
    entries = ran(Kind.THEN, 102, 102, counts=(8, 1, 0))
    for part in workload.ALL_MEMBERS:
        end = last_end if part == "grandchild" else 101
        entries += ran(Kind.MEMBER, 100, end, part=part, attempt=3, has_returned=part != "fails")
    status = BatchStatus("batch", "finished", succeeded=8, failed=1)
    found = findings(audit.batches, entries, batches={"batch": status})
    assert found == ["batches' `then` came before their members had ended"] * (last_end > 102)
