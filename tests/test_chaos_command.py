"""How `make chaos` schedules its runs, and what it reports."""

import multiprocessing
import os

from chaos.report import Result, table_of
from chaos.run import Verdict
from chaos.scheduler import Task, side_by_side


def test_tasks_that_fit_run_side_by_side():
    meeting = multiprocessing.get_context("fork").Barrier(2, timeout=60)
    assert sorted(result for _, result in side_by_side([Task(1, meeting.wait)] * 2, 2)) == [0, 1]


def test_a_task_that_takes_every_slot_ends_before_the_next_starts(tmp_path):
    done = tmp_path / "done"
    ended = side_by_side([Task(3, lambda: "first"), Task(1, done.exists)], slots=2)
    assert next(ended) == (0, "first")
    done.touch()
    assert list(ended) == [(1, True)]


def test_the_others_go_on_after_a_tasks_process_dies():
    tasks = [Task(1, lambda: os._exit(1)), Task(1, lambda: "ran")]
    assert list(side_by_side(tasks, slots=1)) == [(0, None), (1, "ran")]


def test_a_setups_row_fails_if_any_of_its_runs_did():
    results = [
        Result("A", 0, Verdict({"accepted": 1}, ["1 lost"])),
        Result("A", 50, Verdict({"accepted": 2_000}, [])),
        Result("B", 50, Verdict({}, ["the run broke off"])),
        Result("C", 50, Verdict({"accepted": 3}, [])),
    ]
    assert table_of(results, ["accepted"]).splitlines()[2:] == [
        "| A | FAILED with 0 faults | 2,000 |",
        "| B | FAILED with 50 faults |  |",
        "| C | passed | 3 |",
    ]
