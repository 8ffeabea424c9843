"""Databases and a broker that misbehaves on request."""

import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psycopg

from babelqueue import EnvelopeCodec, InMemoryTransport
from babelqueue.exceptions import PublishError
from babelqueue.outbox import Outbox, OutboxRelay, PostgresOutboxStore, SqliteOutboxStore
from babelqueue.outbox.databases import store_opener

URN = "urn:shop:orders:created"


class Database:
    def __init__(self, address, table):
        self.address, self.table = address, table
        self.is_postgres = address.startswith("postgresql:")
        self.store_type = PostgresOutboxStore if self.is_postgres else SqliteOutboxStore

    def connect(self):
        if self.is_postgres:
            return psycopg.connect(self.address)
        return sqlite3.connect(self.address, timeout=30, check_same_thread=False)

    def store(self, connection, **options):
        return self.store_type(connection, table=self.table, **options)

    def relay_store(self, **options):
        return closing(self.store(None, connect=self.connect, **options))

    def fill(self, numbers, queue="orders"):
        with closing(self.connect()) as connection:
            write(self.store(connection), numbers, queue)
            connection.commit()

    def rows(self):
        with self.relay_store() as store:
            return store.fetch_unpublished(10_000)


def write(store, numbers, queue="orders"):
    outbox = Outbox(store)
    return [outbox.write(EnvelopeCodec.make(URN, {"n": n}, queue=queue)) for n in numbers]


class Broker(InMemoryTransport):
    """Calls `before_send` first, and fails a whole batch if `rejects` one of its messages."""

    def __init__(self):
        super().__init__()
        self.numbers = []
        self.calls = 0
        self.rejects = lambda message: False
        self.before_send = lambda: None

    def send(self, messages):
        self.calls += 1
        self.before_send()
        if any(map(self.rejects, messages)):
            raise PublishError("no\0 room", range(len(messages)))
        super().send(messages)
        self.numbers.extend([number_of(message) for message in messages])


def number_of(message):
    return EnvelopeCodec.decode(message.body)["data"].get("n")


class Gate:
    """Keeps its caller waiting until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self):
        self.reached.set()
        assert self.opened.wait(30)


def relay_of(broker, store, **options):
    return OutboxRelay(broker, store, **{"backoff_step": 0} | options)


@contextmanager
def running(relay):
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(relay.run, poll_interval=0.02)
        try:
            yield
        finally:
            relay.stop()
        run.result()


def relay_until_signalled(database, number):
    broker = Broker()
    broker.before_send = lambda: os.kill(os.getpid(), number)
    with database.relay_store(lease=0.3) as store:
        relay_of(broker, store).run()


class Shop:
    """A database that is named by a URL."""

    def __init__(self, url):
        self.url = url
        self.is_postgres = url.startswith("postgresql")

    def connect(self, **options):
        if self.is_postgres:
            return closing(psycopg.connect(self.url, **options))
        return closing(sqlite3.connect(self.url.removeprefix("sqlite:///"), **options))

    def query(self, sql):
        with self.connect() as connection:
            cursor = connection.execute(sql)
            rows = cursor.fetchall() if cursor.description else None
            connection.commit()
        return rows

    def has_outbox(self):
        if self.is_postgres:
            return bool(self.query("SELECT 1 FROM pg_tables WHERE tablename = 'babelqueue_outbox'"))
        return bool(self.query("SELECT 1 FROM sqlite_master WHERE name = 'babelqueue_outbox'"))

    def store(self):
        return closing(store_opener(self.url)())

    def relay(self, app):
        with self.store() as store:
            return relay_of(app, store).drain().published


@contextmanager
def new_database(server, name, template="template1"):
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f'CREATE DATABASE "{name}" TEMPLATE "{template}"')
        try:
            yield f"{server.rpartition('/')[0]}/{name}"
        finally:
            admin.execute(f'DROP DATABASE "{name}" WITH (FORCE)')


def take_all(app, queue=None):
    """The numbers of the ready messages, in the order in which a worker would get them."""
    numbers = []
    while message := app.transport.pop(queue or app.queue, 0):
        numbers.append(number_of(message))
        app.transport.ack(message)
    return numbers
