import threading

import pytest

from babelqueue.transports.kafka import committer
from tests.contract.stage import only_on
from tests.support import wait_until


@pytest.mark.parametrize("lease", [3])
@only_on(["kafka"])
def test_a_commit_that_lands_on_a_new_topic_skips_nothing(stage, monkeypatch):
    commit_offsets, replaced = committer.commit_offsets, threading.Event()

    def commit_late(client, offsets):
        if [each.offset for each in offsets] == [1] and not replaced.is_set():
            replaced.set()
            stage.broker.delete_queue(stage.queue)
            stage.broker.create_queue(stage.queue)
            stage.publish("new")
        return commit_offsets(client, offsets)

    monkeypatch.setattr(committer, "commit_offsets", commit_late)
    handled = []
    stage.work(handled.append)
    stage.publish("old")
    wait_until(lambda: {"n": "new"} in handled, timeout=50)
