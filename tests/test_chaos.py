"""The short form of `make chaos`, and proof that it notices a broken transport."""

import pytest
from msgspec.structs import replace

from chaos.audit import Audit, DeadLetter
from chaos.faults import Fault
from chaos.ledger import Confirmed, Ledger, Ran, Sent
from chaos.run import under_faults
from chaos.setups import LONG_LEASE, SETUPS
from chaos.soak import table_growth


@pytest.fixture(params=SETUPS)
def on_shared_server(request, server_url, queue, tmp_path):
    setup = SETUPS[request.param]
    url = setup.kind.server and server_url(setup.kind.server)
    return lambda lease: setup(tmp_path, lease, queue, url)


def test_a_run_without_faults_has_no_duplicates(on_shared_server):
    verdict = under_faults(on_shared_server(LONG_LEASE), 1_000, faults=0, seed=1)
    assert verdict.problems == []
    assert verdict.figures["accepted"] == 1_000
    for duplicates in ("repeated", "published twice", "extra dead letters"):
        assert verdict.figures[duplicates] == 0


def test_nothing_is_lost_or_altered_when_processes_are_killed_and_frozen(on_shared_server):
    verdict = under_faults(on_shared_server(lease=5), 1_000, faults=4, seed=1)
    assert verdict.problems == []
    assert (verdict.figures["accepted"], verdict.figures["faults"]) == (1_000, 4)


@pytest.mark.parametrize("name", ["redis", "postgres"])
def test_nothing_is_lost_or_altered_under_every_kind_of_fault(tmp_path, name):
    setup = SETUPS[name](tmp_path, lease=3)
    verdict = under_faults(setup, 5_000, faults=len(setup.faults), seed=1)
    assert verdict.problems == []
    assert (verdict.figures["accepted"], verdict.figures["faults"]) == (5_000, len(setup.faults))


def test_a_soak_tells_growing_tables_from_those_that_vacuum_keeps_in_bounds():
    bounded, growing = [30_000 + n % 10 * 3_000 for n in range(100)], range(0, 300_000, 3_000)
    assert table_growth(bounded, dead_letters=6_000)[1] == []
    assert table_growth(growing, dead_letters=6_000)[1] == [
        "the tables grew from 117,000 to 297,000 KiB"
    ]


def test_a_broken_transport_is_caught(tmp_path):
    setup, connect = SETUPS["redis"](tmp_path, LONG_LEASE), "tests.broken_transport:connect"
    verdict = under_faults(setup, 200, faults=0, seed=1, connect=connect, stall_seconds=15)
    assert verdict.problems[1:] == [
        "2 lost, such as [1, 7]",
        "2 altered, such as [2, 23]",
        "1 dead-lettered without cause, such as [90]",
        "1 repeated beyond the bound, such as [4]",
        "1 dead-lettered again beyond the bound, such as [57]",
    ]


@pytest.fixture
def audit(tmp_path):
    """The problems with one publish, at time 0, and what followed on a broker like Kafka."""

    def problems(runs, faults, dead=(), is_confirmed=True):
        ledger, numbers = Ledger(tmp_path), [each.number for each in runs]
        ledger.runs = runs
        ledger.sent["s"] = Sent(0, "producer", "s", numbers)
        ledger.confirmed["s"] = Confirmed(1, "s", numbers if is_confirmed else [])
        letters = [DeadLetter(number, "s", intact=True) for number in dead]
        found = Audit(ledger, letters, faults, SETUPS["kafka"]).problems()
        return [problem.partition(",")[0] for problem in found]

    return problems


def ran(at, number, process="worker", isolated=False):
    return Ran(at, process, "s", number, 0, failed=False, intact=True, isolated=isolated)


def struck(at, victim="worker", may_repeat=2):
    return Fault("cut", {victim: may_repeat}, at, at)


@pytest.mark.parametrize(
    ("fault", "beyond"),
    [(struck(101), 1), (struck(101, "another"), 3), (struck(50), 3), (struck(150), 3)],
    ids=["too many", "another worker", "long before", "long after"],
)
def test_a_fault_explains_only_the_repeats_that_its_victim_could_hold(audit, fault, beyond):
    runs = [ran(100, n) for n in range(3)] + [ran(200, n, "successor") for n in range(3)]
    assert audit(runs, [fault]) == [f"{beyond} repeated beyond the bound"]


@pytest.mark.parametrize("is_refusing", [True, False])
def test_a_rebalance_explains_a_repeat_only_of_what_was_being_refused(audit, is_refusing):
    runs = [replace(ran(at, 7), failed=True) for at in (100, 104)]
    faults = [struck(101, "another")] + [Fault("refuse", {}, 99, 103)] * is_refusing
    assert audit(runs, faults, dead=[7]) == ([] if is_refusing else ["1 repeated beyond the bound"])


def test_a_fault_explains_only_so_many_extra_dead_letters(audit):
    assert audit([ran(100, 7)], [struck(101)], dead=[7] * 3) == []
    assert audit([ran(100, 7)], [struck(101)], dead=[7] * 4) == [
        "1 dead-lettered again beyond the bound"
    ]


def test_an_unconfirmed_publish_that_arrived_needs_a_fault(audit):
    assert audit([ran(2, 1)], [struck(0.5, "producer")], is_confirmed=False) == []
    for unrelated in (struck(0.5, "worker"), struck(-1, "producer")):
        found = audit([ran(2, 1)], [unrelated], is_confirmed=False)
        assert found == ["1 published again without cause"]


@pytest.mark.parametrize(
    ("faults", "isolated", "is_excused"), [(5, 3, True), (5, 2, False), (4, 3, False)]
)
def test_a_healthy_dead_letter_needs_five_faults_and_three_alone(
    audit, faults, isolated, is_excused
):
    runs = [ran(100 * n, 1, isolated=n >= faults - isolated) for n in range(faults)]
    found = audit(runs, [struck(100 * n + 1) for n in range(faults)], dead=[1])
    assert found == ([] if is_excused else ["1 dead-lettered without cause"])
