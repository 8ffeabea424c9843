"""Reserves, renews and settles the messages of one queue."""

import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import redis
from msgspec import Struct

from babelqueue.backends.redis.connections import Argument, Connection, failure
from babelqueue.backends.redis.pools import Loan
from babelqueue.core.batching import BATCH_BYTES, batches
from babelqueue.core.messages import Action, Delivery, Failure, Settlement
from babelqueue.exceptions import LeaseLostError
from babelqueue.transports.consumer import Consumer, CrashCounter
from babelqueue.transports.redis import frames
from babelqueue.transports.redis.layouts import Place
from babelqueue.transports.redis.scripts import BATCH_MESSAGES, token_prefix
from babelqueue.transports.redis.settings import Settings
from babelqueue.transports.redis.watchers import Watcher, Watchers

_SETTLED = -1
"""A deadline that no reservation can match."""


class _Receipt(Struct, gc=False):
    value: bytes
    """The message as it was in the ready list."""
    member: bytes
    """The message as it is in the lease set."""
    deadline: float
    """The latest deadline that we set. If Redis has a later one, another worker holds the lease."""
    copied_to: str = ""
    """On a cluster, the key in another slot to which this message has already been copied."""


class _Route(Struct, frozen=True, gc=False):
    """Settlements with the same route share a script call, and fail together."""

    operation: Literal["finish", "release", "leave"]
    queue: str = ""
    place: Place | None = None


_ACK = _Route("finish")


class _CrashCounts(CrashCounter):
    """Kept beside the counts of lease expiries, and removed with them."""

    def __init__(self, settings: Settings, queue: str) -> None:
        self._settings = settings
        self._queue = queue

    def read(self, delivery: Delivery) -> int:
        return self._run(delivery.receipt.member)

    def write(self, delivery: Delivery, count: int) -> None:
        self._run(delivery.receipt.member, count)

    def _run(self, *arguments: Argument) -> int:
        layout = self._settings.layout
        keys = layout.keys(self._queue)
        try:
            with self._settings.shared.borrow(keys.ready) as connection:
                return int(connection.run(layout.scripts.crashes, keys, *arguments))
        except redis.RedisError as error:
            raise failure("count crashes on", self._queue, error) from None


class RedisConsumer(Consumer):
    has_lasting_receipts = True

    def __init__(self, settings: Settings, watchers: Watchers, queue: str) -> None:
        self._settings = settings
        self._layout = settings.layout
        self._queue = queue
        self._keys = settings.layout.keys(queue)
        self._watchers = watchers
        self._watcher: Watcher | None = None
        self._empty_until = 0.0
        """The queue was found empty, and no delayed message is due before this monotonic time."""
        self.crash_counter = _CrashCounts(settings, queue)

    def reserve(self, limit: int, wait: float) -> list[Delivery]:
        now = time.monotonic()
        give_up = now + wait
        if not self._watcher or wait < self._watcher.latency:
            self._empty_until = 0.0  # The watcher might not report a message within this wait.
        try:
            while True:
                if now >= self._empty_until:
                    with self._borrow() as connection:
                        if deliveries := self._take(connection, min(limit, BATCH_MESSAGES)):
                            return deliveries
                    now = time.monotonic()
                self._watcher = self._watcher or self._watchers.watch(self._keys)
                if now >= give_up:
                    return []
                if self._watcher.wait(max(min(give_up, self._empty_until) - now, 0)):
                    self._empty_until = 0.0
                now = time.monotonic()
        except redis.RedisError as error:
            self._empty_until = 0.0
            raise failure("reserve from", self._queue, error) from None

    def renew(self, held: Sequence[Delivery]) -> list[Delivery]:
        try:
            with self._borrow() as connection:
                for part in batches(held, lambda delivery: len(delivery.body), BATCH_MESSAGES):
                    self._extend(connection, [delivery.receipt for delivery in part])
        except redis.RedisError as error:
            raise failure("renew leases on", self._queue, error) from None
        return [delivery for delivery in held if delivery.receipt.deadline == _SETTLED]

    def settle(self, batch: Sequence[Settlement]) -> list[Failure]:
        routes: defaultdict[_Route, list[Settlement]] = defaultdict(list)
        acks, ack = routes[_ACK], Action.ACK
        for settlement in batch:
            (acks if settlement.action is ack else routes[self._route(settlement)]).append(
                settlement
            )
        failures: list[Failure] = []
        outage: redis.RedisError | None = None
        for route, settlements in routes.items():
            parts = list(batches(settlements, _size, BATCH_MESSAGES))
            for part in reversed(parts) if route.place == "head" else parts:
                error = outage  # Each further call would wait for its own timeout.
                try:
                    if not outage:
                        with self._borrow() as connection:
                            failures += self._apply(connection, route, part)
                except redis.ResponseError as refusal:
                    error = refusal
                except redis.RedisError as broken:
                    error = outage = broken
                if error:
                    doing = "move a message to" if route.place else "settle a message on"
                    reason = failure(doing, route.queue or self._queue, error)
                    failures += (Failure(settlement, reason) for settlement in part)
        return failures

    def close(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher:
            watcher.close()

    def write_receipt(self, delivery: Delivery) -> str:
        """A member holds a whole body, so write only its digest and how the value differs."""
        value, member = delivery.receipt.value, delivery.receipt.member
        head = _shared_length(value, member)
        tail = _shared_length(value[head:][::-1], member[head:][::-1])
        middle = value[head : len(value) - tail].hex()
        digest = _digest(member, value)
        return f"{delivery.receipt.deadline}:{digest}:{head}:{middle}:{len(member) - tail}"

    def read_receipt(self, text: str) -> Delivery:
        score, digest, head, middle, rest = text.split(":")
        if math.isnan(deadline := float(score)):
            raise ValueError(text)
        try:
            with self._borrow() as connection:
                members = connection.call(
                    "ZRANGE", self._keys.leases, deadline, deadline, "BYSCORE"
                )
        except redis.RedisError as error:
            raise failure("read the leases of", self._queue, error) from None
        for member in members:
            value = member[: int(head)] + bytes.fromhex(middle) + member[int(rest) :]
            if _digest(member, value) == digest:
                return Delivery(value, _Receipt(value, member, deadline))
        raise LeaseLostError(f"the message is no longer leased from {self._queue!r}")

    def _borrow(self) -> Loan:
        return self._settings.shared.borrow(self._keys.ready)

    def _now(self, connection: Connection) -> float:
        return self._settings.now(connection, self._keys.ready)

    def _extend(self, connection: Connection, receipts: Sequence[_Receipt]) -> None:
        now = self._now(connection)
        # A one-second lease could otherwise end the moment after its renewal.
        deadline = max(self._settings.deadline(now), math.floor(now) + 2)
        try:
            for position in self._run_settle(connection, "renew", deadline, receipts):
                receipts[position].deadline = _SETTLED
        finally:  # Even after an error: the script may have run, and only its reply be lost.
            for receipt in receipts:
                if receipt.deadline != _SETTLED:
                    receipt.deadline = max(receipt.deadline, deadline)

    def _take(self, connection: Connection, limit: int) -> list[Delivery]:
        """What is ready now. If nothing is, this sets `_empty_until`."""
        settings, scripts = self._settings, self._layout.scripts
        deadline = settings.deadline(self._now(connection))
        allowance = settings.migration_limit
        unmoved, values, leased, lapses, next_due = connection.run(
            scripts.reserve,
            self._keys,
            *self._migration(connection, allowance),
            limit,
            deadline,
            prefix := token_prefix(),
        )
        members = self._layout.members(values, leased, prefix)
        deliveries = [
            Delivery(value, _Receipt(value, member, deadline))
            for value, member in zip(values, members, strict=True)
        ]
        for delivery, count in zip(deliveries, lapses, strict=False):
            delivery.lapses = count
        if self._layout.headers:
            frames.unframe(deliveries)
        # An error here must not strand the deliveries. It will come again on the next call.
        with suppress(redis.RedisError):
            while unmoved and (allowance := allowance - BATCH_MESSAGES) > 0:
                _, unmoved = connection.run(
                    scripts.migrate, self._keys, *self._migration(connection, allowance)
                )
        if not deliveries:
            due_in = float(next_due) - self._now(connection) if next_due else math.inf
            self._empty_until = time.monotonic() + due_in
        return deliveries

    def _migration(self, connection: Connection, allowance: int) -> tuple[Argument, ...]:
        recover = int(self._settings.recovers_expired)
        return self._now(connection), min(allowance, BATCH_MESSAGES), BATCH_BYTES, recover

    def _route(self, settlement: Settlement) -> _Route:
        if settlement.action is Action.LEAVE:
            return _Route("leave")
        copy = settlement.copy
        if settlement.action is Action.RELEASE:
            return _Route("release", self._queue, "delayed" if settlement.delay else "head")
        assert copy is not None
        waits = settlement.action is Action.RETRY and self._layout.retries_wait_in_delayed
        return _Route("finish", copy.queue, "delayed" if copy.delay or waits else "tail")

    def _apply(
        self, connection: Connection, route: _Route, settlements: Sequence[Settlement]
    ) -> list[Failure]:
        layout = self._layout
        receipts = [settlement.delivery.receipt for settlement in settlements]
        destination: tuple[str, ...] = ()
        writes: list[Argument] = []
        if route.place:
            self._empty_until = 0.0
            writes += (
                layout.value(s.copy) if s.copy else s.delivery.receipt.value for s in settlements
            )
        if route.place == "delayed":
            now, delays = self._now(connection), [(s.copy or s).delay for s in settlements]
            destination = layout.delayed_keys(route.queue, min(delays))
            writes += (layout.due_at(now, delay) for delay in delays)
        elif route.place:
            destination = layout.ready_keys(route.queue)
        if route.place and layout.slot(self._keys.ready) != layout.slot(destination[0]):
            stale = self._copy_then_finish(connection, route.place, receipts, destination, writes)
        else:
            stale = self._run_settle(
                connection, route.operation, route.place or "", receipts, destination, writes
            )
        for receipt in receipts:
            receipt.deadline = _SETTLED
        lost = f"a message on queue {self._queue!r} was settled already, or its lease expired"
        return [Failure(settlements[position], LeaseLostError(lost)) for position in stale]

    def _copy_then_finish(
        self,
        connection: Connection,
        place: Place,
        receipts: Sequence[_Receipt],
        destination: tuple[str, ...],
        writes: Sequence[Argument],
    ) -> list[int]:
        """As `_run_settle`, across slots. A crash halfway leaves a duplicate, and loses nothing."""
        stale = set(self._run_settle(connection, "leave", "", receipts))
        ours = [row for row in range(len(receipts)) if row not in stale]
        if rows := [row for row in ours if receipts[row].copied_to != destination[0]]:
            columns = range(0, len(writes), len(receipts))
            cells = [writes[start + row] for start in columns for row in rows]
            send = self._layout.scripts.send
            connection.run(send, destination, place, token_prefix(), len(rows), *cells)
            for row in rows:
                receipts[row].copied_to = destination[0]
        if ours:
            expired = self._run_settle(connection, "finish", "", [receipts[row] for row in ours])
            stale.update(ours[position] for position in expired)
        return sorted(stale)

    def _run_settle(
        self,
        connection: Connection,
        operation: str,
        detail: Argument,
        receipts: Sequence[_Receipt],
        destination: Sequence[str] = (),
        writes: Sequence[Argument] = (),
    ) -> list[int]:
        """The positions of the stale receipts."""
        deadlines = [receipt.deadline for receipt in receipts]
        if len(set(deadlines)) == 1:
            del deadlines[1:]
        stale: list[int] = connection.run(
            self._layout.scripts.settle,
            (*self._keys, *destination),
            *(operation, detail, token_prefix(), len(receipts), len(deadlines), *deadlines),
            *[receipt.member for receipt in receipts],
            *writes,
        )
        return stale


def _size(settlement: Settlement) -> int:
    return len((settlement.copy or settlement.delivery).body)


def _digest(member: bytes, value: bytes) -> str:
    """It covers the value too, so that a mistyped receipt cannot release an altered message."""
    return hashlib.sha256(member + value).hexdigest()[:24]


def _shared_length(one: bytes, other: bytes) -> int:
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
