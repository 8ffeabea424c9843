"""Cuts work into batches that are bounded by count and by bytes."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")

BATCH_BYTES = 2**20
"""A batch takes no further item once it has this many bytes."""


def pop_all(items: deque[T]) -> list[T]:
    """For the one thread that takes from `items`. What others append meanwhile stays there."""
    pop = items.popleft
    return [pop() for _ in range(len(items))]


def take_batch(
    items: Iterable[T],
    size: Callable[[T], int],
    max_count: int = sys.maxsize,
    max_bytes: int = BATCH_BYTES,
) -> list[T]:
    """The first batch. Its last item may take it past `max_bytes`.

    No item beyond the batch is read, so `items` may be an iterator that removes them from a queue.
    """
    batch = []
    for item in islice(items, max_count):
        batch.append(item)
        max_bytes -= size(item)
        if max_bytes <= 0:
            break
    return batch


def batches(
    items: Iterable[T],
    size: Callable[[T], int],
    max_count: int = sys.maxsize,
    max_bytes: int = BATCH_BYTES,
) -> Iterator[list[T]]:
    """All the items, in order, cut as by `take_batch`."""
    remaining = iter(items)
    while batch := take_batch(remaining, size, max_count, max_bytes):
        yield batch


def batches_within(
    items: Iterable[T], size: Callable[[T], int], max_count: int, max_bytes: int
) -> Iterator[list[T]]:
    """As `batches`, for a broker's hard limit: only an item on its own can exceed `max_bytes`."""
    batch: list[T] = []
    total = 0
    for item in items:
        item_bytes = size(item)
        if batch and (len(batch) == max_count or total + item_bytes > max_bytes):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += item_bytes
    if batch:
        yield batch
