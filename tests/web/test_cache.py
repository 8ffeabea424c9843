import threading

import pytest

from babelqueue.exceptions import TransportError
from babelqueue.web import cache
from tests.support import wait_until


@pytest.fixture
def stuck():
    yield (event := threading.Event())
    event.set()


def test_a_read_that_was_repeated_as_stuck_still_gives_its_answer(stuck, monkeypatch):
    reads, answered = cache.Cache(), threading.Event()
    first = reads.read("key", lambda: answered.wait() and "slow")
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_REPEAT_STUCK_READ_AFTER", 0)
        assert reads.read("key", stuck.wait) is not first
    answered.set()
    wait_until(lambda: reads.read("key", stuck.wait) is first)
    assert first.value() == "slow"


def test_a_silent_broker_holds_only_so_many_threads(stuck):
    reads = cache.Cache()
    *waiting, refused = [reads.read(n, stuck.wait) for n in range(33)]
    assert not any(read.ended.is_set() for read in waiting)
    with pytest.raises(TransportError, match="32 earlier reads"):
        refused.value()
