import pytest

from babelqueue.core.batching import batches, batches_within, take_batch


@pytest.mark.parametrize(
    ("sizes", "loose", "strict"),
    [
        ([], [], []),
        ([1] * 7, [[1] * 3, [1] * 3, [1]], [[1] * 3, [1] * 3, [1]]),
        ([5, 5, 1], [[5, 5], [1]], [[5, 5], [1]]),
        ([6, 6, 1], [[6, 6], [1]], [[6], [6, 1]]),
        ([99, 0, 99], [[99], [0, 99]], [[99], [0], [99]]),
    ],
)
def test_batches_end_at_the_count_or_the_bytes(sizes, loose, strict):
    assert list(batches(sizes, int, 3, 10)) == loose
    assert list(batches_within(sizes, int, 3, 10)) == strict


@pytest.mark.parametrize(("count", "room", "taken"), [(2, 99, [1, 2]), (9, 3, [1, 2]), (0, 9, [])])
def test_nothing_is_read_beyond_a_batch(count, room, taken):
    items = iter([1, 2, 3])
    assert take_batch(items, int, count, room) == taken
    assert taken + list(items) == [1, 2, 3]
