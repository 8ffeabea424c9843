"""Work is counted in pages that the server reads, which no busy computer can change."""

import psycopg
import pytest

from babelqueue.backends.postgres.connection import Connection
from babelqueue.core.messages import Action, Settlement

BACKLOG = 20_000


@pytest.fixture
def pages_for_a_claim(app, monkeypatch):
    """Repeats a consumer's next claim under EXPLAIN, and rolls that back."""

    def query(self, statement, *parameters):
        if ".claim(" in statement:
            for _ in range(2):  # The first also reads the catalog.
                self.run_script("BEGIN")
                ((plan,),) = real(
                    self, f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {statement}", *parameters
                )
                self.run_script("ROLLBACK")
            pages.append(sum(plan[0]["Plan"][f"Shared {how} Blocks"] for how in ("Hit", "Read")))
        return real(self, statement, *parameters)

    def measure(consumer):
        app.publish("urn:x", {})
        with monkeypatch.context() as patch:
            patch.setattr(Connection, "query", query)
            assert consumer.reserve(1, 0)
        return pages[-1]

    real, pages = Connection.query, []
    return measure


@pytest.mark.parametrize("options", [{}, {"delay": 600}, {"queue": "default.dlq"}], ids=str)
def test_a_claim_reads_few_pages_behind_any_backlog(app, pages_for_a_claim, options):
    alone = pages_for_a_claim(app.transport.open("default"))
    app.publish_many("urn:x", [{}] * BACKLOG, **options)
    assert pages_for_a_claim(app.transport.open("default")) < alone + 30


def test_a_claim_steps_over_what_an_old_snapshot_keeps(app, server, pages_for_a_claim):
    consumer = app.transport.open("default")
    alone = pages_for_a_claim(consumer)
    with psycopg.connect(server) as reader:
        reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        reader.execute("SELECT 1")
        app.publish_many("urn:x", [{}] * BACKLOG)
        while held := consumer.reserve(5000, 0):
            consumer.settle([Settlement(Action.ACK, each) for each in held])
        consumer._bookmarks.sweep_at = float("inf")  # Sweeps get a share of the real time.
        assert pages_for_a_claim(consumer) < alone + 30
        assert pages_for_a_claim(app.transport.open("default")) > alone + 300
