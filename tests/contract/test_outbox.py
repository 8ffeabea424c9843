"""The outbox's relay, from a real table to every broker."""

import pytest

from babelqueue.outbox import OutboxRelay
from babelqueue.testing.contract.rig import bodies, envelope
from babelqueue.testing.contract.scanning import listed
from tests.contract.stage import across_processes
from tests.contract.test_redrive import AWKWARD
from tests.outbox.tools import Database


@pytest.fixture
def table(tmp_path):
    database = Database(str(tmp_path / "shop.db"), "outbox")
    with database.relay_store() as store:
        store.create_table()
    return database


@pytest.fixture
def relay(stage, table):
    with table.relay_store() as store:
        yield OutboxRelay(stage.transport, store, batch_size=25, backoff_step=0)


def save(table, queue, rows):
    connection = table.connect()
    with connection:
        for body in rows:
            table.store(connection).save(body.decode(), queue)
    connection.close()


def test_rows_arrive_byte_for_byte_and_one_that_is_too_large_stays(stage, table, relay):
    rows = [b'{"job":"urn:x","data":%s}' % AWKWARD, *map(envelope, range(60))]
    too_large = envelope(padding=stage.transport.traits.max_message_bytes)
    save(table, stage.queue, [too_large, *rows])
    result = relay.drain()
    assert (result.published, result.failed) == (61, 1)
    stage.rig.assert_same(bodies(listed(stage.rig)), rows)
    assert [row.id for row in table.rows()] == ["1"]


@across_processes
def test_rows_that_the_broker_refuses_stay(stage, table, relay):
    rows = [envelope(number) for number in range(3)]
    save(table, stage.queue, rows)
    stage.publisher.stats()  # The embedded queue makes its file on first use.
    with stage.broker.refusing_writes(stage.queue):
        assert relay.flush().failed == 3
    assert [(row.body.encode(), row.attempts) for row in table.rows()] == [(b, 1) for b in rows]
