import json
import random
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from babelqueue.core.messages import Delivery
from babelqueue.transports.kafka.commit_metadata import MAX_METADATA
from babelqueue.transports.kafka.offset_tracker import OffsetTracker


def fetch(tracker, offsets):
    return [offset for offset in offsets if tracker.add(offset, Delivery(b"", None), 0)]


def crash(tracker, log):
    """What the next owner hands out."""
    offset, metadata = tracker.commit(is_last=False)
    assert len(metadata) <= MAX_METADATA
    return fetch(OffsetTracker(offset, metadata), [at for at in log if at >= offset])


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.integers(0, 80), st.booleans(), min_size=1), st.integers(0, 80))
def test_the_next_owner_gets_exactly_the_unsettled_records(is_settled, refetched):
    log, first = sorted(is_settled), OffsetTracker(-1, None)
    for offset in fetch(first, log):
        if is_settled[offset]:
            del first.pending[offset]
    start, metadata = first.commit(is_last=False)
    second = OffsetTracker(start, metadata)
    fetch(second, [at for at in log if start <= at < refetched])
    unsettled = [at for at in log if not is_settled[at]]
    assert crash(first, log) == crash(second, log) == unsettled


def test_gaps_that_do_not_fit_in_a_commit_repeat_records_and_lose_none():
    log, tracker = range(10**12, 10**12 + 40_000), OffsetTracker(-1, None)
    for offset in random.Random(1).sample(fetch(tracker, log), 20_000):
        del tracker.pending[offset]
    assert set(tracker.pending) < set(crash(tracker, log)) < set(log)


@pytest.mark.parametrize(
    "metadata", ["someone else's", "{}", '{"format":"babelqueue-1","end":9,"unsettled":[[8,9]]}']
)
def test_metadata_that_is_foreign_or_outdated_skips_nothing(metadata):
    assert fetch(OffsetTracker(5, metadata), range(5, 10)) == [5, 6, 7, 8, 9]


def test_a_log_that_starts_again_is_read_from_its_start():
    tracker = OffsetTracker(5, '{"format":"babelqueue-1","end":9,"unsettled":[[5,6]]}')
    assert fetch(tracker, range(10)) == list(range(10))


def test_far_more_gaps_fit_than_can_be_listed_and_they_keep_their_lease_expiries():
    log, tracker = range(10**6, 10**6 + 4_000), OffsetTracker(-1, None)
    for offset in fetch(tracker, log)[1::2]:
        del tracker.pending[offset]
    for offset in (log[0], log[-2]):
        tracker.pending[offset].delivery.lapses = 7
    heir = OffsetTracker(*tracker.commit(is_last=False))
    assert fetch(heir, log) == list(tracker.pending)
    assert [each.delivery.lapses for each in heir.pending.values()] == [7, *[1] * 1_998, 7]


def test_what_the_previous_release_wrote_is_read_whole():
    metadata = '{"format":"babelqueue-1","end":9,"unsettled":[[5,6,4,0,0],[7,8,1,3,1700000000000]]}'
    tracker = OffsetTracker(5, metadata)
    fetch(tracker, range(5, 10))
    found = {at: (r.delivery.lapses, r.attempts, r.due) for at, r in tracker.pending.items()}
    assert found == {5: (4, 0, 0), 7: (1, 3, 1700000000000), 9: (0, 0, 0)}


def test_the_previous_release_finds_its_spans_and_no_count_that_it_would_dead_letter_for():
    """It reads `end` and five numbers of each span, and gives up at five lease expiries."""
    log, tracker = range(10**6, 10**6 + 4_000), OffsetTracker(-1, None)
    for offset in fetch(tracker, log)[1::2]:
        del tracker.pending[offset]
    tracker.pending[log[0]].delivery.lapses = 9
    stored = json.loads(tracker.commit(is_last=False)[1])
    assert (stored["format"], stored["end"]) == ("babelqueue-1", log[2 * 126])
    assert stored["unsettled"][0][:5] == [log[0], log[1], 2, 0, 0]
    assert stored["unsettled"][1:] == [[at, at + 1, 1] for at in log[2 : 2 * 126 : 2]]


def test_a_long_line_of_waiting_records_is_never_early_for_the_next_owner():
    log, tracker, now = range(10**9, 10**9 + 20_000), OffsetTracker(-1, None), time.time() * 1000
    for place, offset in enumerate(fetch(tracker, log)):
        tracker.pending[offset].due = round(now + 60_000 + 500 * place)
    after = OffsetTracker(*tracker.commit(is_last=True))
    assert fetch(after, log) == list(log)
    waits = [(tracker.pending[at].due - now, after.pending[at].due - now) for at in log]
    assert all(wait <= later <= 1.25 * wait for wait, later in waits)
