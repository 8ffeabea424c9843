"""The wrapper that decides whether a delivery runs, is skipped, or comes back later."""

import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from babelqueue.core.cleartext import safe_key
from babelqueue.core.context import MIN_RELEASE_DELAY, Call, Postpone, current_call
from babelqueue.core.messages import Delivery
from babelqueue.core.routes import Route
from babelqueue.core.signatures import Handler
from babelqueue.core.steps import Run, Steps, call_route, wrap_handler
from babelqueue.envelope.reading import Envelope
from babelqueue.exceptions import ConfigurationError, DecryptError, TransportError
from babelqueue.idempotency import batching
from babelqueue.idempotency.batching import Batcher, KeyAhead
from babelqueue.idempotency.records import Record, read_record, write_record
from babelqueue.idempotency.shared import SharedStore
from babelqueue.idempotency.store import (
    ClaimingStore,
    Entry,
    IdempotencyStore,
    log,
    log_unrecorded,
    new_holder,
)

_UUID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")


def wrap(
    store: IdempotencyStore,
    handler: Handler,
    *,
    key: Callable[..., str | int | None] | None = None,
    keep_result: bool = False,
) -> Handler:
    """A handler that skips the messages which `handler` has already finished.

    `key` takes a handler's arguments and names the message, in the place of `meta["id"]`.
    With `keep_result`, what `handler` returns is stored as JSON, and duplicates return it too.
    """
    if isinstance(store, type) or not isinstance(store, IdempotencyStore):
        raise ConfigurationError("store must be an object with `seen`, `remember` and `forget`")
    if keep_result and not isinstance(store, ClaimingStore):
        raise ConfigurationError(
            "keep_result needs an InMemoryStore, SqliteStore, PostgresStore or RedisStore"
        )
    naming = None if key is None else Route(key)

    def key_of(data: dict[str, Any], meta: dict[str, Any], envelope: Any) -> str | None:
        name = _as_text(call_route(naming, data, meta, envelope)) if naming else meta.get("id")
        if not name or not isinstance(name, str):
            return None
        # The copies of a fan-out share an id, and each must run.
        subscriber = meta.get("subscriber")
        name = f"{name}@{subscriber}" if subscriber else name
        return safe_key(name) if naming else name

    def key_ahead(delivery: Delivery, envelope: Envelope) -> str | None:
        if not naming:
            delivery.envelope = envelope  # So that the worker need not read it again.
        elif envelope is delivery.envelope:
            return None  # The user's function might change it.
        return key_of(envelope.data, envelope.meta, naming and envelope.as_dict())

    def around(data: dict[str, Any], meta: dict[str, Any], envelope: dict[str, Any]) -> Steps:
        if not (name := key_of(data, meta, envelope)):
            return _run_unguarded(keep_result, data)
        # An id names a message within its queue; the caller's own key, within the whole store.
        queue = None if naming else _queue_of(meta)
        if shared and (call := current_call.get()) and _may_batch(call, wrapper, meta, naming):
            return _in_batches(shared, keep_result, name, queue, data, call, key_ahead)
        if claiming:
            return _under_claim(claiming, keep_result, name, queue, data)
        return _unless_seen(store, name, queue, data)

    claiming = store if isinstance(store, ClaimingStore) else None
    shared = store if isinstance(store, SharedStore) else None
    wrapper = wrap_handler(handler, around)
    return wrapper


def _may_batch(call: Call, wrapper: Handler, meta: dict[str, Any], naming: Route | None) -> bool:
    """Whether a worker called `wrapper` itself, and will settle the message after it returns."""
    route = call.route
    return (
        route.handler is wrapper
        and meta is call.envelope.meta
        and call.scope.upcoming is not None
        and not call.is_settled
        # Such a job reads ahead for itself, and its status could say "succeeded" too early.
        and call.delivery.run is None
        # Keys that are made from encrypted fields cannot be known ahead.
        and not (naming and call.plaintexts is not None)
        # After a crash, each prefetched message would wait for its claim inside a worker.
        and not call.session.transport.traits.counts_receives
    )


def _queue_of(meta: dict[str, Any]) -> str | None:
    call = current_call.get()
    queue = call.session.queue if call else meta.get("queue")
    return queue if isinstance(queue, str) else None


def _as_text(key: object) -> str | None:
    if key is None or isinstance(key, str):
        return key
    if type(key) is int:
        return str(key)
    raise ConfigurationError(f"key must return text, an integer or None, not {type(key).__name__}")


def _run_unguarded(keep_result: bool, data: dict[str, Any]) -> Steps:
    return _passed_on((yield Run(data)), keep_result)


def _passed_on(result: object, keep_result: bool) -> object:
    """A tracked job's result is stored with its status, whether or not the guard keeps it."""
    call = current_call.get()
    return result if keep_result or (call and call.route.is_tracked) else None


def _unless_seen(
    store: IdempotencyStore, key: str, queue: str | None, data: dict[str, Any]
) -> Steps:
    """For a user's store, which holds only keys. Extra keys say in which queues an id has run.

    A UUID gets no extra keys: it is unique as a rule, and the store may accept only UUIDs.
    """
    is_shared = queue is not None and not _UUID.match(key)
    in_this_queue, in_some_queue = f"{key}@{queue}#", f"{key}@#"

    def has_run() -> bool:
        if not store.seen(key):
            return False
        return not is_shared or store.seen(in_this_queue) or not store.seen(in_some_queue)

    def remember() -> None:
        for name in (in_this_queue, in_some_queue, key) if is_shared else (key,):
            if not (is_shared and store.seen(name)):  # The store may refuse a repeat.
                store.remember(name)

    if (yield has_run):
        return None
    result = yield Run(data)
    yield remember
    return _passed_on(result, False)


def _under_claim(
    store: ClaimingStore,
    keep_result: bool,
    key: str,
    queue: str | None,
    data: dict[str, Any],
    timed: Callable[[float], None] | None = None,
) -> Steps:
    """With round trips of its own. `timed` is told how long the handler took."""
    holder = new_holder()
    if finished := (yield from _claim(store, key, holder)):
        return (yield from _as_duplicate(store, keep_result, key, queue, data, finished))

    def end(record: bytes | None, seconds: float) -> Steps:
        if timed:
            timed(seconds)
        if record is None:
            return _end_claim(store, partial(store.release, key, holder))
        return _end_claim(store, partial(store.finish, key, holder, record))

    return (yield from _run_claimed(store, keep_result, key, holder, queue, data, end))


def _in_batches(
    store: SharedStore,
    keep_result: bool,
    key: str,
    queue: str | None,
    data: dict[str, Any],
    call: Call,
    key_ahead: KeyAhead,
) -> Steps:
    batcher, urn = Batcher.of(store, call.scope), call.envelope.job
    claim = batcher.take(call.delivery, key) or (yield from batcher.claim(call, key))
    if not claim:
        timed = partial(batcher.note_duration, urn, key_ahead)
        return (yield from _under_claim(store, keep_result, key, queue, data, timed))
    if claim.finished:
        return (yield from _as_duplicate(store, keep_result, key, queue, data, claim.finished))

    def end(record: bytes | None, seconds: float) -> Steps | None:
        batcher.note_duration(urn, key_ahead, seconds)
        if record is not None and not store.send_record(claim, record):
            # Before the next message starts, so that a crash repeats none that has finished.
            claim.outcome = record
            return _end_claim(store, partial(store.end_all, [claim]))
        batcher.end(claim, call.delivery, record)
        return batcher.flush() if seconds > batching.QUICK or call.is_settled else None

    return (yield from _run_claimed(store, keep_result, key, claim.holder, queue, data, end))


def _as_duplicate(
    store: ClaimingStore,
    keep_result: bool,
    key: str,
    queue: str | None,
    data: dict[str, Any],
    finished: Entry,
) -> Steps:
    """Skips the message, unless its id has finished only in another queue."""
    record = read_record(finished.result)
    if not (own_key := record.key_in(queue, key)):
        return _kept_result(record) if keep_result else None
    result = yield from _under_claim(store, keep_result, own_key, None, data)
    # This queue's record is found only through the first queue's.
    yield from _end_claim(store, partial(store.prolong, key))
    return result


def _run_claimed(
    store: ClaimingStore,
    keep_result: bool,
    key: str,
    holder: str,
    queue: str | None,
    data: dict[str, Any],
    end: Callable[[bytes | None, float], Steps | None],
) -> Steps:
    """`end` is given the record, or None if the handler failed, and the handler's seconds."""
    store.start_renewing(key, holder)
    started = time.monotonic()
    try:
        result = yield Run(data)
    except GeneratorExit:
        raise  # The caller has gone and can run no further step, so the claim must expire.
    except BaseException:
        yield from end(None, time.monotonic() - started) or ()
        raise
    else:
        seconds = time.monotonic() - started
        yield from end(_record_of(result if keep_result else None, queue, holder), seconds) or ()
        return _passed_on(result, keep_result)
    finally:
        store.stop_renewing(holder)


def _claim(store: ClaimingStore, key: str, holder: str) -> Steps:
    """None once the claim is `holder`'s, or the entry of a message that has finished."""
    while True:
        try:
            other = yield from _call_store(store, partial(store.claim, key, holder))
            if other is None or other.holder is None:
                return other
            why = "another delivery of it is being handled"
        except TransportError as error:
            log.warning("a message must wait for the idempotency store: %s", error)
            why = "the idempotency store cannot be used"
        if _can_release():
            raise Postpone(why)
        yield partial(time.sleep, MIN_RELEASE_DELAY)


def _can_release() -> bool:
    """False for an acknowledged message, and on a broker that counts each receive as an attempt."""
    call = current_call.get()
    if call is None:
        return True
    return not (call.is_settled or call.session.transport.traits.counts_receives)


def _call_store(store: ClaimingStore, call: Callable[[], Any]) -> Steps:
    return (yield call) if store.blocks else call()


def _end_claim(store: ClaimingStore, call: Callable[[], None]) -> Steps:
    try:
        yield from _call_store(store, call)
    except TransportError as error:
        log_unrecorded(error)


def _record_of(result: object, queue: str | None, holder: str) -> bytes:
    try:
        return write_record(msgspec.json.encode(result), queue, holder)
    except Exception:
        text = "a handler's %s result is not JSON or could not be encrypted, so None is kept"
        log.error(text, type(result).__name__)
        return write_record(b"null", queue, holder)


def _kept_result(record: Record) -> Any:
    """The message has finished, so a result that cannot be read must not fail its duplicate."""
    try:
        return record.value()
    except DecryptError as error:
        log.error("a duplicate returns None: %s", error)
        return None
