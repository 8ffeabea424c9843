"""A worker of 0.1.0 dead-letters a message whose stored count of lease expiries is five."""

import sqlite3
import time
from contextlib import closing

import redis

from babelqueue.core.messages import Action, Settlement
from babelqueue.redis_transport import RedisTransport
from babelqueue.transports.registry import transport_for

BODY = '{"job":"urn:x","attempts":0}'
MOST_STORED = 3
"""While it is reserved. Its expiry adds one."""


def abandon_again_and_again(transport, queue, stored, expire):
    transport.publish(queue, BODY)
    for count in range(8):
        with closing(transport.open(queue)) as consumer:
            (delivery,) = consumer.reserve(1, 30)
            assert delivery.lapses == count
            assert stored() <= MOST_STORED
            if count == 7:
                assert not consumer.settle([Settlement(Action.ACK, delivery)])
        expire()


def test_sqlite_counts_them_all_and_stores_less(tmp_path):
    with (
        transport_for(f"sqlite:///{tmp_path}/q.db") as transport,
        closing(sqlite3.connect(tmp_path / "q.db", isolation_level=None)) as db,
    ):
        abandon_again_and_again(
            transport,
            "orders",
            lambda: db.execute("SELECT lapses FROM messages").fetchall()[0][0],
            lambda: db.execute("UPDATE messages SET rank = 1"),
        )


def test_redis_counts_them_all_and_stores_less(redis_url, queue):
    times = [int(time.time())]
    with (
        RedisTransport(redis_url, clock=lambda: times[-1]) as transport,
        redis.Redis.from_url(redis_url) as client,
    ):

        def stored():
            counts = client.hgetall(f"{queue}:lapses")
            return sum(int(count) for field, count in counts.items() if b":" not in field)

        abandon_again_and_again(transport, queue, stored, lambda: times.append(times[-1] + 100))
        assert not client.keys(f"{queue}*")
