"""The keys and bytes of each record. Two releases share them in a rolling deploy.

`stored_formats.json` is never regenerated. For a new field, keep its entries readable and add one.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from babelqueue import ConcurrencyLimit, RateLimit
from babelqueue.core.limits import check_limits
from babelqueue.core.messages import JobOptions, Outgoing
from babelqueue.envelope.summary import Summary
from babelqueue.jobs import debouncing
from babelqueue.jobs.batches import records as batches
from babelqueue.jobs.batches import recovery
from babelqueue.jobs.batches.finishing import THENS, Then
from babelqueue.jobs.limits.concurrency import SLOTS, Slots
from babelqueue.jobs.limits.limiter import keys_of
from babelqueue.jobs.limits.rate import WINDOWS, Window
from babelqueue.jobs.run_factory import limits_of
from babelqueue.jobs.runs import Member, Run
from babelqueue.jobs.store import JobStore
from babelqueue.jobs.tracking import records as jobs
from babelqueue.jobs.tracking.tracker import Tracker
from babelqueue.state.base import Outcome, Record, StateStore
from babelqueue.worker.pauses import set_paused

STORED = json.loads(Path(__file__).with_name("stored_formats.json").read_text())
URN, NOW = "urn:shop:export", 1_800_000_000.5


class Writes(list):
    """An empty store that notes what is written."""

    read, update_all = StateStore.read, StateStore.update_all

    def now(self):
        return NOW

    def commit(self, groups, durable=True):
        self += [write for group in groups for write in group]
        return [Outcome(True, [None]) for _ in groups]


def store_of(state, cipher=None):
    store = JobStore(state, 60, cipher)
    store.now = lambda: NOW
    return store


def job_record(store):
    return jobs.JobRecord(
        state="retrying",
        created_at=1_800_000_000_000,
        urn=URN,
        queue="exports",
        attempts=2,
        holder=2**61,
        checksum=7,
        started_at=NOW + 1,
        finished_at=NOW + 2,
        result=jobs.seal(store, b'{"rows":5}'),
        error=jobs.sealed_text(store, "KeyError: 'é'"),
        progress=jobs.sealed_progress(store, (1.0, 2.0, "writing")),
        lapses=3,
        alive_until=NOW + 3,
        is_at_most_once=True,
        is_cancel_requested=False,
        due_at=NOW + 4,
        expires_at=NOW + 5,
    )


def limit_key(limit):
    return keys_of(check_limits([limit], URN, ()), {"customer": 7})[0][1]


def records():
    """By name: the key, the codec and the value."""
    cipher = SimpleNamespace(encrypt=bytes.hex)
    head = batches.Head(
        state="running",
        then=URN,
        created_at=NOW,
        expires_at=NOW + 1,
        counts=[1, 2, 3, 4],
        is_cancelled=True,
        finished_at=NOW + 2,
        queues=["exports"],
    )
    then = Then(urn=URN, queue="exports", trace_id="t", headers={"a": "b"}, body=b"{}")
    slots = Slots(
        progress_at=NOW,
        holders={1: (2, NOW + 1)},
        waiters={3: (NOW + 2, NOW + 3)},
        duration=0.25,
        line_ends_at=NOW + 4,
    )
    window = Window(buckets={1_800_000_001_000: 5}, line_ends_at=NOW + 1, busy_at=NOW + 2)
    by_customer = ConcurrencyLimit(1, key=lambda data: data["customer"])
    return {
        "job": (jobs.job_key("id"), jobs.RECORDS, job_record(store_of(Writes()))),
        "encrypted job of a subscriber": (
            jobs.job_key("id", "billing"),
            jobs.RECORDS,
            job_record(store_of(Writes(), cipher)),
        ),
        "batch head with queues": (batches.head_key("b"), batches.HEADS, head),
        "batch part": (
            batches.part_key("b", "p"),
            batches.PARTS,
            batches.Part(outcomes=bytearray([0, 1, 2, 3]), is_declared=True, added={"q": 5}),
        ),
        "batch handover": (
            recovery._key("h"),
            recovery.HANDOVERS,
            recovery.Handover(
                batch="b", due_at=NOW, sent={"p": 4}, queues=["exports"], failed=Member("b", "p", 1)
            ),
        ),
        "batch then": (batches.then_key("b"), THENS, then),
        "concurrency limit": (limit_key(by_customer), SLOTS, slots),
        "rate limit": (limit_key(RateLimit("5/min", name="bank")), WINDOWS, window),
    }


def pause(state):
    set_paused(state, "exports", True)


def debounce(state):
    summaries = [Summary(urn=URN, id=name, created_at=1_800_000_000_000) for name in "ab"]
    options = JobOptions(debounce_key="product-7")
    messages = [Outgoing("exports", b"", each, job_options=options) for each in summaries]
    debouncing.supersede_earlier(store_of(state), messages)


def batch_with_queues(state):
    batches.create(store_of(state), "b", URN, b"", 60)
    found = {write.key: Record(write.value, b"1") for write in state}
    state.get = lambda keys: [found.get(key) for key in keys]
    outcomes = "succeeded", "failed", "cancelled"
    ends = [(Member("b", "p", index), outcome, {}) for index, outcome in enumerate(outcomes)]
    batches.apply(store_of(state), [batches.Change("b", ends, {"p": 4}, {"exports"}, "running")])


def as_stored(key, value):
    return {"key": list(key), "value": value.hex()}


@pytest.mark.parametrize("name", records())
def test_a_record_is_written_and_read_as_it_always_was(name):
    key, codec, value = records()[name]
    assert as_stored(key, codec.encode(value)) == STORED[name]
    assert codec.decode(Record(bytes.fromhex(STORED[name]["value"]), b"1")) == value


@pytest.mark.parametrize("act", [pause, debounce, batch_with_queues])
def test_a_feature_writes_what_it_always_did(act):
    act(written := Writes())
    assert [as_stored(each.key, each.value) for each in written] == STORED[act.__name__]


def test_batch_records_without_queues_are_still_read():
    head = batches.HEADS.decode(Record(bytes.fromhex(STORED["batch head"]["value"]), b"1"))
    assert (head.counts, head.finished_at, head.queues) == ([1, 2, 3, 4], NOW + 2, [])
    head = batches.HEADS.decode(Record(bytes.fromhex(STORED["batch"][-1]["value"]), b"1"))
    assert (head.state, head.counts) == ("running", [1, 1, 1, 1])


def test_upcoming_jobs_are_listed_where_cancel_has_always_looked():
    run = Run(None, "exports", URN, "id", 0, 1, 0, 0, key=jobs.job_key("0123456789"))
    Tracker(store_of(written := Writes()), 10).list_upcoming([run, run])
    ((collection, _, partition),) = [each.key for each in written]
    assert (collection, partition, written[0].value) == ("upcoming", "jobs", b"23456789" * 2)


def test_failures_are_noted_where_a_redrive_has_always_looked():
    Tracker(store_of(written := Writes()), 10)._note_failure()
    assert [(*each.key, each.ttl) for each in written] == [("failures", "60", "jobs", 120)]


def test_debounced_jobs_take_turns_under_the_key_that_they_always_did():
    run = Run(None, "exports", URN, "id", 0, 1, 0, 0, superseded_key=jobs.job_key("any"))
    envelope = SimpleNamespace(meta={"ext": {"babelqueue": {"debounce": "digest"}}})
    assert [list(key) for _, key in limits_of(run, envelope, {})] == [STORED["debounce limit"]]
