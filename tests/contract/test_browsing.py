"""What operators do with dead letters and waiting messages, on every broker."""

from babelqueue import BabelQueue
from babelqueue.admin import browsing, failures, queues
from babelqueue.core.messages import Outgoing
from babelqueue.envelope import records
from babelqueue.envelope.summary import summarize
from babelqueue.testing.contract.rig import envelope


def bury(app, *errors):
    bodies = [envelope() for _ in errors]
    for body, error in zip(bodies, errors, strict=True):
        record = records.failure_record(body, records.block("failed", app.queue, 1, 1, error=error))
        app.transport.send([Outgoing(app.dead_letter_queue_of(app.queue), record, summarize(body))])
    return [summarize(body).id for body in bodies]


def test_a_group_and_a_chosen_dead_letter_are_counted_and_only_those_touched(stage, broker, queue):
    with BabelQueue(broker.url(60), queue=queue) as app:
        bury(app, "order 1 is gone", "order 2 is gone", "no stock")
        gone, stock = failures.group(app, queue, seconds=60).groups
        counted = failures.count(app, queue, failures.Selection(group=gone.key), seconds=60)
        later = bury(app, "order 3 is gone")
        assert (counted.total, failures.redrive(app, counted).moved) == (2, {queue: 2})
        browsing.delete(app, queue, stock.example_ref)
        assert [it.id for it in browsing.page(app, queue, "dead").messages] == later


def test_a_purge_ends_the_batch_whose_members_it_deletes(stage, broker, queue):
    with BabelQueue(broker.url(60), queue=queue, state="memory://") as app:
        with app.batch() as batch:
            for _ in range(3):
                batch.add("urn:x", {})
        assert queues.purge(app, queue) == 3
        app.features.recover_batches([queue])
        assert (batch.status().state, batch.status().cancelled) == ("finished", 3)
