"""Adds messages, each batch in one statement."""

import time
from collections.abc import Callable, Iterable, Sequence

import msgspec
from msgspec import Struct

from babelqueue.backends.postgres.arrays import bytea_array
from babelqueue.backends.postgres.connection import Prepared, Row
from babelqueue.backends.postgres.database import Database
from babelqueue.core.backpressure import timeout_for_room
from babelqueue.core.messages import NO_DUPLICATES, Duplicates, EnqueueOptions, Outgoing
from babelqueue.envelope.subclasses import as_base
from babelqueue.envelope.text import well_formed
from babelqueue.exceptions import BusyError, ConfigurationError, QueueFull
from babelqueue.transports.postgres.columns import header_bytes, microseconds
from babelqueue.transports.postgres.notifications import SINGLE, Notifications
from babelqueue.transports.sql.refusals import duplicate_id, queue_full

Query = Callable[..., list[Row]]

_APPEND = "SELECT {schema}.append($1, $2, $3, $4, $5, $6, $7)"
# For a run of single publishes, where calling a function would cost the server a fifth more.
_APPEND_ONE = """
    INSERT INTO {schema}.messages
        (seq, turn, rank, enqueued_at, priority, state, queue, headers, body)
    VALUES (nextval('{schema}.turns'), currval('{schema}.turns'), 0, {now}, 0, {READY}, $1, $2, $3)
"""
_NO_OPTIONS = EnqueueOptions()
_MAX_PAUSE = 0.1
_MAX_LIMIT = 2**62


class _Message(Struct, omit_defaults=True, gc=False):
    """An element of the JSON that the function `new_rows` reads."""

    queue: str
    start: int
    size: int
    priority: int
    delay: int = 0
    ttl: int | None = None
    key: bytes | None = None
    headers: bytes | None = None
    own_id: bytes | None = None
    dedupe_key: bytes | None = None
    id: bytes | None = None


class _Outcome(Struct):
    """What the function `enqueue` returns."""

    positions: list[int] | None = None
    ids: list[str] | None = None
    conflict: int | None = None
    full: str | None = None
    locked: bool = False
    format: int | None = None


class Inserter:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._notifications = Notifications()
        self._append = Prepared(database.schema.sql(_APPEND))
        self._append_one = Prepared(database.schema.sql(_APPEND_ONE))
        self.statement = database.schema.sql("SELECT {schema}.enqueue($1::text, $2::bytea)")
        """Inserts any batch. `arguments` gives its parameters, and `outcome` reads its result."""

    def send(self, messages: Sequence[Outgoing]) -> Duplicates:
        """Commit all or none, waiting for room and for names that are locked."""
        started, pause = time.monotonic(), 0.002
        while True:
            try:
                return self.insert(messages, self._database.query)
            except QueueFull:
                if (remaining := started + timeout_for_room(messages) - time.monotonic()) <= 0:
                    raise
            except BusyError:
                timeout = self._database.options.socket_timeout
                if (remaining := started + timeout - time.monotonic()) <= 0:
                    raise
            time.sleep(min(pause, remaining))
            pause = min(2 * pause, _MAX_PAUSE)

    def insert(self, messages: Sequence[Outgoing], query: Query) -> Duplicates:
        """One attempt, on a connection of ours that commits straight afterwards."""
        if not messages:
            return NO_DUPLICATES
        first = messages[0]
        options = first.options or _NO_OPTIONS
        if _can_be_refused(options) or not _are_alike(messages):
            payloads = map(self._notifications.payload, {each.queue for each in messages})
            request = self._request(messages, filter(None, payloads), may_lock=True)
            return self.outcome(messages, query(self.statement, *request)[0][0])
        headers = header_bytes(first.headers)
        notification = self._notifications.payload(first.queue)
        if len(messages) == 1 and not (notification or first.delay or first.options):
            query(self._append_one, first.queue, headers, first.body)
            return NO_DUPLICATES
        query(
            self._append,
            first.queue,
            bytea_array([message.body for message in messages]),
            headers,
            int(options.priority),
            microseconds(first.delay),
            microseconds(options.ttl) if options.ttl else None,
            notification,
        )
        return NO_DUPLICATES

    def arguments(self, messages: Sequence[Outgoing]) -> tuple[str, bytes]:
        """For a transaction that may last: it takes no lock on the queue."""
        payloads = {SINGLE + message.queue for message in messages}
        return self._request(messages, payloads, may_lock=False)

    def outcome(self, messages: Sequence[Outgoing], result: str) -> Duplicates:
        """The duplicates. Raises if the batch was refused, in which case nothing was written."""
        outcome = msgspec.json.decode(result, type=_Outcome)
        if outcome.conflict is not None:
            message = messages[outcome.conflict]
            raise duplicate_id(message.queue, (message.options or _NO_OPTIONS).own_id)
        if outcome.full is not None:
            raise queue_full(outcome.full, _limits(messages)[outcome.full])
        if outcome.locked:
            raise BusyError(
                f"an open transaction in {self._database.name} has published the same id or "
                "dedupe_key, or locked the queue, so nothing was written; try again when it ends"
            )
        if outcome.format is not None:
            schema = self._database.schema
            schema.refuse_newer(outcome.format)
            raise ConfigurationError(
                f"the schema {schema.name!r} has format version {outcome.format}, and this release "
                f"needs version {schema.version}; run 'babelqueue setup'"
            )
        ids = [bytes.fromhex(each).decode() for each in outcome.ids or ()]
        return dict(zip(outcome.positions or (), ids, strict=True))

    def _request(
        self, messages: Sequence[Outgoing], notifications: Iterable[str], *, may_lock: bool
    ) -> tuple[str, bytes]:
        listed, start = [], 1
        for message in messages:
            listed.append(_describe(message, start))
            start += len(message.body)
        request = {
            "format": self._database.schema.version,
            "may_lock": may_lock,
            "notifications": list(notifications),
            "messages": listed,
        }
        if any(message.options and _can_be_refused(message.options) for message in messages):
            request["on_conflict"] = [(m.options or _NO_OPTIONS).on_conflict for m in messages]
            request["limits"] = _limits(messages)
        text = msgspec.json.encode(request, enc_hook=as_base).decode()
        return text, b"".join([message.body for message in messages])


def _describe(message: Outgoing, start: int) -> _Message:
    described = _Message(message.queue, start, len(message.body), 0, key=message.key)
    if message.delay:
        described.delay = microseconds(message.delay)
    if message.headers:
        described.headers = header_bytes(message.headers)
    if options := message.options:
        described.priority = int(options.priority)
        described.ttl = microseconds(options.ttl) if options.ttl else None
        described.own_id = options.own_id.encode() if options.own_id else None
        if options.dedupe_key is not None:
            described.dedupe_key = options.dedupe_key.encode()
            described.id = well_formed(message.summary.id).encode()
    return described


def _can_be_refused(options: EnqueueOptions) -> bool:
    return bool(options.own_id or options.dedupe_key is not None or options.max_pending)


def _are_alike(messages: Sequence[Outgoing]) -> bool:
    first = messages[0]
    queue, delay, headers, options = first.queue, first.delay, first.headers, first.options
    for message in messages:
        if (
            message.key is not None
            or message.queue != queue
            or message.delay != delay
            or (message.options is not options and message.options != options)
            or (message.headers is not headers and message.headers != headers)
        ):
            return False
    return True


def _limits(messages: Sequence[Outgoing]) -> dict[str, int]:
    return {
        message.queue: min(limit, _MAX_LIMIT)
        for message in messages
        if message.options and (limit := message.options.max_pending)
    }
