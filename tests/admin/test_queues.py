import pytest

from babelqueue.admin.queues import QueueGrewError, count_waiting, known_queues, purge
from babelqueue.admin.stats import queue_stats


def test_work_queues_are_listed_even_if_only_their_dead_letters_remain(app):
    app.publish("urn:x", {}, queue="emails")
    app.publish("urn:x", {}, queue="billing.dlq")
    assert [it.name for it in known_queues(app)] == ["billing", "emails", "orders"]
    assert [it.name for it in known_queues(app, ["b", "a", "b"])] == ["b", "a"]


def test_a_purge_takes_no_more_than_was_agreed_to(app):
    app.publish("urn:x", {}, delay=3600)
    agreed = count_waiting(app, "orders")
    app.publish("urn:x", {})
    with pytest.raises(QueueGrewError, match="has 2 messages by now"):
        purge(app, "orders", at_most=agreed)
    assert purge(app, "orders", at_most=2) == 2
    assert count_waiting(app, "orders") == 0


def test_reported_and_paused_queues_are_known_and_their_dead_letter_queues_are_not(app, report):
    report("emails", ago=100, has_stopped=True, dead_letter_queue="graveyard")
    app.publish("urn:x", {}, queue="graveyard")
    app.pause("reports")
    assert [(it.name, it.dead_letter_queue, it.is_paused) for it in known_queues(app)] == [
        ("emails", "graveyard", False),
        ("orders", "orders.dlq", False),
        ("reports", "reports.dlq", True),
    ]
    assert queue_stats(app)["emails"].dead == 1
