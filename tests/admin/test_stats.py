import pytest

from babelqueue.admin.stats import StatsHistory, queue_stats, total_size
from babelqueue.exceptions import ConfigurationError


def test_sizes_cover_every_queue_by_default(app):
    app.publish("urn:x", {})
    app.publish("urn:x", {}, queue="emails", delay=3600)
    assert {name: it.ready for name, it in queue_stats(app).items()} == {"emails": 0, "orders": 1}
    assert total_size(app, [], ["ready", "delayed", "ready"]) == 2
    with pytest.raises(ConfigurationError, match="not 'waiting'"):
        total_size(app, [], ["waiting"])


def test_a_history_gives_rates_and_keeps_a_queue_that_has_drained(app):
    app.publish("urn:x", {}, queue="emails")
    history = StatsHistory(app)
    assert history.read()["emails"].ready_per_second is None
    app.transport.admin.purge("emails")
    reading = history.read()["emails"]
    assert (reading.trend, reading.dead_per_second) == ([1, 0], 0)
    assert reading.ready_per_second < 0
