"""Work is counted in steps of SQLite's own machine, which no busy computer can change."""

import pytest

from babelqueue import BabelQueue


def steps_to_handle_one(state, backlog):
    with BabelQueue("memory://") as app:
        options = {"delayed": {"delay": 600}, "dead": {"queue": "default.dlq"}}.get(state, {})
        app.publish_many("urn:x", [{}] * backlog, **options)
        consumer = app.transport.open("default")
        while state == "leased" and consumer.reserve(1000, 0):
            pass
        app.publish("urn:x", {})
        steps = []
        app.transport._database.run(lambda db: db.set_progress_handler(lambda: steps.append(1), 1))
        app.transport.ack(app.transport.pop("default", 0))
        return len(steps)


@pytest.mark.parametrize("state", ["ready", "delayed", "leased", "dead"])
def test_a_claim_costs_the_same_behind_any_backlog(state):
    assert 0 < steps_to_handle_one(state, 5000) == steps_to_handle_one(state, 50)
