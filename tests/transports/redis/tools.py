"""Shorthand for the Redis tests."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from babelqueue.core.messages import Action, Outgoing, Settlement
from babelqueue.envelope.summary import Summary
from babelqueue.exceptions import PublishError, TransportError
from babelqueue.idempotency import RedisStore
from babelqueue.transports.redis.watchers import MAX_BLOCKING_QUEUES
from tests.support import wait_until

MANUAL = Path(__file__).parents[3] / "docs/brokers/redis.md"
NOW = 1_767_225_600


class Clock:
    def __init__(self):
        self.now = NOW + 0.75

    def __call__(self):
        return self.now


def job(number=0, attempts=0):
    return b'{"job":"urn:x","data":{"n":%d},"attempts":%d}' % (number, attempts)


def outgoing(queue, body, **fields):
    return Outgoing(queue, body, Summary(), **fields)


def send(transport, queue, *values, **fields):
    transport.send([outgoing(queue, value, **fields) for value in values])


def bodies(deliveries):
    return [delivery.body for delivery in deliveries]


def acks(deliveries):
    return [Settlement(Action.ACK, delivery) for delivery in deliveries]


def dead_letter(delivery, queue):
    return Settlement(Action.DEAD_LETTER, delivery, outgoing(f"{queue}.dlq", b"record"))


def retry(delivery, queue, body, delay=0):
    return Settlement(Action.RETRY, delivery, outgoing(queue, body, delay=delay))


def drain(consumer):
    """Every body that is ready, acknowledged."""
    found = []
    while deliveries := consumer.reserve(500, 0):
        found += bodies(deliveries)
        assert consumer.settle(acks(deliveries)) == []
    return found


def scored(server, key):
    return server.zrange(key, 0, -1, withscores=True)


def documented_user():
    return re.search(r"^ACL SETUSER .*?(?=\n```)", MANUAL.read_text(), re.M | re.S)[0]


def assert_crashes_are_counted(transport, queue, clock):
    """Leaves the queue empty, by acknowledging a message whose count is not 0."""
    send(transport, queue, job(1), job(2))
    for crashes in range(3):
        consumer = transport.open(queue)
        suspect, innocent = consumer.reserve(2, 0)
        counter = consumer.crash_counter
        assert (counter.read(suspect), counter.read(innocent)) == (crashes, 0)
        counter.write(suspect, crashes + 1)
        counter.write(innocent, 1)
        counter.write(innocent, 0)
        assert consumer.settle([Settlement(Action.RELEASE, suspect)]) == []
        consumer.reserve(1, 0)
        clock.now += 90
        held = sorted(consumer.reserve(2, 0), key=lambda delivery: delivery.body)
        assert [delivery.lapses for delivery in held] == [crashes + 1] * 2
        assert consumer.settle([Settlement(Action.RELEASE, each) for each in held]) == []
    assert consumer.settle(acks(consumer.reserve(2, 0))) == []


def requests(server):
    """How many scripts and blocking commands were sent. A consumer sends nothing else."""
    stats = server.info("commandstats")
    names = "eval", "evalsha", "blmove"
    return sum(stats.get(f"cmdstat_{name}", {}).get("calls", 0) for name in names)


@contextmanager
def idle_consumers(transport, stem):
    """More than can block, so that some are polled. Each has found its queue empty."""
    consumers = {
        f"{stem}{n}": transport.open(f"{stem}{n}") for n in range(MAX_BLOCKING_QUEUES + 12)
    }
    try:
        assert not any(consumer.reserve(1, 0.005) for consumer in consumers.values())
        yield consumers
    finally:
        for consumer in consumers.values():
            consumer.close()


def assert_each_is_woken(transport, consumers):
    with ThreadPoolExecutor(len(consumers)) as pool:
        waits = [pool.submit(consumer.reserve, 1, 20) for consumer in consumers.values()]
        transport.send([outgoing(name, name.encode()) for name in consumers])
    assert [bodies(wait.result()) for wait in waits] == [[name.encode()] for name in consumers]


def assert_idle_queues_are_woken(transport, stem):
    with idle_consumers(transport, stem) as consumers:
        assert_each_is_woken(transport, consumers)


def assert_store_works(url, prefix):
    ids = [f"message-{number}" for number in range(20)]
    with RedisStore(url, key_prefix=prefix) as store:
        for message_id in ids:
            store.remember(message_id)
        store.forget(ids[0])
        assert [message_id for message_id in ids if store.seen(message_id)] == ids[1:]


class Load:
    """A thread that publishes numbered jobs, and one that dead-letters them as they are."""

    def __init__(self, transport, queue):
        self.confirmed, self.errors = [], []
        self.moved = 0
        self._transport, self._queue = transport, queue
        self._stop = threading.Event()

    def __enter__(self):
        self._pool = ThreadPoolExecutor()
        self._threads = [self._pool.submit(self._publish), self._pool.submit(self._consume)]
        return self

    def __exit__(self, *exc_info):
        self._stop.set()
        self._pool.shutdown()
        for thread in self._threads:
            thread.result()

    def wait_for_progress(self):
        sent, moved = len(self.confirmed), self.moved
        wait_until(lambda: len(self.confirmed) > sent + 50 and self.moved > moved + 50)

    def remains(self):
        """Every job that the queue and its dead letters hold, once the threads have stopped."""
        names = self._queue, f"{self._queue}.dlq"
        return [body for name in names for body in drain(self._transport.open(name))]

    def _publish(self):
        number = 0
        while not self._stop.wait(0.001):
            number += 1
            try:
                send(self._transport, self._queue, job(number))
                self.confirmed.append(job(number))
            except PublishError as error:
                self.errors.append(error)

    def _consume(self):
        consumer, dlq = self._transport.open(self._queue), f"{self._queue}.dlq"
        while not self._stop.wait(0.001):
            try:
                held = consumer.reserve(20, 0.05)
            except TransportError as error:
                self.errors.append(error)
                continue
            copies = [Settlement(Action.DEAD_LETTER, d, outgoing(dlq, d.body)) for d in held]
            failures = consumer.settle(copies)
            self.errors += (failure.error for failure in failures)
            self.moved += len(held) - len(failures)
        consumer.close()
