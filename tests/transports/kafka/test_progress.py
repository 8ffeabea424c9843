import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from babelqueue.core.messages import Delivery
from babelqueue.transports.kafka.progress import MAX_METADATA, Progress


def fetch(progress, offsets):
    return [offset for offset in offsets if progress.add(offset, Delivery(b"", None), 0)]


def crash(progress, log):
    """What the next owner hands out."""
    offset, metadata = progress.commit(is_last=False)
    assert len(metadata) <= MAX_METADATA
    return fetch(Progress(offset, metadata), [at for at in log if at >= offset])


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.integers(0, 80), st.booleans(), min_size=1), st.integers(0, 80))
def test_the_next_owner_gets_exactly_the_unsettled_records(is_settled, refetched):
    log, first = sorted(is_settled), Progress(-1, None)
    for offset in fetch(first, log):
        if is_settled[offset]:
            del first.entries[offset]
    start, metadata = first.commit(is_last=False)
    second = Progress(start, metadata)
    fetch(second, [at for at in log if start <= at < refetched])
    unsettled = [at for at in log if not is_settled[at]]
    assert crash(first, log) == crash(second, log) == unsettled


def test_gaps_that_do_not_fit_in_a_commit_repeat_records_and_lose_none():
    log, progress = range(10**12, 10**12 + 4000), Progress(-1, None)
    for offset in fetch(progress, log)[::2]:
        del progress.entries[offset]
    assert set(progress.entries) < set(crash(progress, log)) < set(log)


@pytest.mark.parametrize(
    "metadata", ["someone else's", "{}", '{"format":"babelqueue-1","end":9,"unsettled":[[8,9]]}']
)
def test_metadata_that_is_foreign_or_outdated_skips_nothing(metadata):
    assert fetch(Progress(5, metadata), range(5, 10)) == [5, 6, 7, 8, 9]


def test_a_log_that_starts_again_is_read_from_its_start():
    progress = Progress(5, '{"format":"babelqueue-1","end":9,"unsettled":[[5,6]]}')
    assert fetch(progress, range(10)) == list(range(10))
