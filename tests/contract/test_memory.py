"""What passes over a whole queue holds only a little of it."""

import tracemalloc

import pytest

from babelqueue.redrive import redrive

LETTERS, PADDING = 300, 100_000


@pytest.mark.parametrize("dry_run", [False, True], ids=["redrive", "dry run"])
def test_a_redrive_holds_a_small_part_of_the_dead_letters(stage, dry_run):
    for _ in range(LETTERS // 50):
        stage.dead.fill(50, PADDING)
    tracemalloc.start()
    try:
        result = redrive(stage.transport, stage.dead.queue, to_queue=stage.queue, dry_run=dry_run)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [item.to for item in result.items] == [stage.queue] * LETTERS
    assert peak < LETTERS * PADDING / 2
