"""Runs the named scenario in a Django process of its own: `SCENARIO DATABASE_AS_JSON`."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import django
import pytest
from django.conf import settings
from django.core.management import call_command
from django.db import connection, transaction
from django.test import TestCase

from babelqueue import BabelQueue
from babelqueue.django.outbox import DjangoOutboxStore
from babelqueue.exceptions import ConfigurationError, TransportError
from babelqueue.outbox import OutboxRelayResult
from tests.outbox.tools import Broker, relay_of, write


def the_migration_matches_the_model(store, broker):
    call_command("makemigrations", "--check", "--dry-run")
    call_command("check", "--fail-level", "WARNING")


def rows_share_the_fate_of_the_transaction(store, broker):
    with transaction.atomic():
        write(store, [1])
        with pytest.raises(ConfigurationError, match="inside a transaction"):
            relay_of(broker, store).flush()
        transaction.set_rollback(True)
    with transaction.atomic():
        write(store, [2])
    relay_of(broker, store).drain()
    assert (broker.numbers, store.fetch_unpublished(9)) == ([2], [])


def a_relay_works_inside_a_test_case(store, broker):
    TestCase.setUpClass()
    write(store, [1])
    assert relay_of(broker, store).drain().published == 1


def competing_relays_publish_each_row_once(store, broker):
    with transaction.atomic():
        write(store, range(600))
    relays = [relay_of(broker, DjangoOutboxStore(), batch_size=20) for _ in range(4)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda relay: relay.drain(), relays))
    assert sorted(broker.numbers) == list(range(600))


def failed_rows_are_kept(store, broker):
    bad = store.save("{}", " ")
    write(store, [1])
    relay = relay_of(broker, store)
    broker.rejects = lambda message: True
    assert relay.flush() == OutboxRelayResult(0, 2)
    broker.rejects = lambda message: False
    assert relay.drain() == OutboxRelayResult(1, 0)
    store.mark_failed(bad, "'; --")
    assert [(row.id, row.attempts) for row in store.fetch_unpublished(9)] == [(bad, 2)]


def leases_lapse_unless_their_holder_renews_them(store, broker):
    ids, brief = write(store, [1]), DjangoOutboxStore(lease=1e-6)
    assert brief.reserve("killed", 9) == brief.reserve("alive", 9) != []
    store.renew("alive", ids)
    brief.release("killed", ids, "late", 0)
    assert store.reserve("third", 9) == []


def a_dead_connection_is_replaced(store, broker):
    write(store, [1])
    connection.connection.close()
    with pytest.raises(TransportError):
        relay_of(broker, store).flush()
    assert relay_of(broker, store).flush().published == 1


def an_unknown_database_is_refused(store, broker):
    with pytest.raises(ConfigurationError, match="DATABASES"):
        write(DjangoOutboxStore("absent"), [1])


def a_row_from_another_connection_keeps_its_options(store, broker):
    write(store, [1])
    BabelQueue(transport=broker).publish("urn:a", {}, delay=60, connection=connection.connection)
    assert relay_of(broker, store).drain().published == 2
    assert broker.admin.count("default").delayed == 1
    app = BabelQueue(transport=broker)
    app.publish_many("urn:a", [{}] * 2, key="k", connection=connection.connection)
    assert (len(store.reserve("first", 1)), store.reserve("second", 9)) == (1, [])


SCENARIOS = [
    a_row_from_another_connection_keeps_its_options,
    the_migration_matches_the_model,
    rows_share_the_fate_of_the_transaction,
    a_relay_works_inside_a_test_case,
    competing_relays_publish_each_row_once,
    failed_rows_are_kept,
    leases_lapse_unless_their_holder_renews_them,
    a_dead_connection_is_replaced,
    an_unknown_database_is_refused,
]

if __name__ == "__main__":
    scenario, database = sys.argv[1:]
    settings.configure(
        INSTALLED_APPS=["babelqueue.django.outbox"], DATABASES={"default": json.loads(database)}
    )
    django.setup()
    call_command("migrate", verbosity=0)
    globals()[scenario](DjangoOutboxStore(), Broker())
