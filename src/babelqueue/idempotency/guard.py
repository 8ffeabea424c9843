"""The wrapper that decides whether a delivery runs, is skipped, or comes back later."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from babelqueue.exceptions import ConfigurationError, TransportError
from babelqueue.idempotency.store import ClaimingStore, IdempotencyStore, log, new_holder
from babelqueue.schema.cleartext import safe_key
from babelqueue.worker.policy import MIN_RELEASE_DELAY
from babelqueue.worker.routes import Handler, Postpone, Route, current_call
from babelqueue.worker.wrapping import Run, Steps, wrap_handler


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
    if isinstance(store, ClaimingStore):
        once = partial(_under_claim, store, keep_result)
    elif keep_result:
        raise ConfigurationError("keep_result needs an InMemoryStore, SqliteStore or RedisStore")
    else:
        once = partial(_unless_seen, store)
    naming = None if key is None else Route(key)

    def around(data: dict[str, Any], meta: dict[str, Any], envelope: dict[str, Any]) -> Steps:
        name = _as_text(naming.call(data, meta, envelope)) if naming else meta.get("id")
        if not name or not isinstance(name, str):
            return _always(keep_result, data)
        # The copies of a fan-out share an id, and each must run.
        subscriber = meta.get("subscriber")
        name = f"{name}@{subscriber}" if subscriber else name
        return once(safe_key(name) if naming else name, data)

    return wrap_handler(handler, around)


def _as_text(key: object) -> str | None:
    if key is None or isinstance(key, str):
        return key
    if type(key) is int:
        return str(key)
    raise ConfigurationError(f"key must return text, an integer or None, not {type(key).__name__}")


def _always(keep_result: bool, data: dict[str, Any]) -> Steps:
    result = yield Run(data)
    return result if keep_result else None


def _unless_seen(store: IdempotencyStore, key: str, data: dict[str, Any]) -> Steps:
    if not (yield partial(store.seen, key)):
        yield Run(data)
        yield partial(store.remember, key)


def _under_claim(store: ClaimingStore, keep_result: bool, key: str, data: dict[str, Any]) -> Steps:
    holder = new_holder()
    finished = yield from _claim(store, key, holder)
    if finished:
        return msgspec.json.decode(finished.result) if keep_result else None
    store.start_renewing(key, holder)
    try:
        result = yield Run(data)
    except GeneratorExit:
        raise  # Nobody is left to take a step, so the claim lapses.
    except BaseException:
        yield from _end_claim(store, partial(store.release, key, holder))
        raise
    else:
        result = result if keep_result else None
        yield from _end_claim(store, partial(store.finish, key, holder, _as_json(result)))
        return result
    finally:
        store.stop_renewing(holder)


def _claim(store: ClaimingStore, key: str, holder: str) -> Steps:
    """None once the claim is `holder`'s, or the entry of a message that has finished."""
    while True:
        try:
            other = yield from _ask(store, partial(store.claim, key, holder))
            if other is None or other.holder is None:
                return other
            why = "another delivery of it is being handled"
        except TransportError as error:
            log.warning("a message must wait for the idempotency store: %s", error)
            why = "the idempotency store cannot be used"
        if _can_give_back():
            raise Postpone(why)
        yield partial(time.sleep, MIN_RELEASE_DELAY)


def _can_give_back() -> bool:
    """Not once it is acknowledged, nor to a broker that counts each receive as an attempt."""
    call = current_call.get()
    if call is None or call.holdings is None:
        return True
    return not (call.is_settled or call.holdings.transport.traits.counts_receives)


def _ask(store: ClaimingStore, call: Callable[[], Any]) -> Steps:
    return (yield call) if store.blocks else call()


def _end_claim(store: ClaimingStore, call: Callable[[], None]) -> Steps:
    """The handler's outcome stands: to fail a message that has been handled would run it again."""
    try:
        yield from _ask(store, call)
    except TransportError as error:
        log.error("a handler's outcome was not recorded, so a duplicate will run: %s", error)


def _as_json(result: object) -> bytes:
    try:
        return msgspec.json.encode(result)
    except Exception:
        log.error("a handler's %s result is not JSON, so None is kept", type(result).__name__)
        return b"null"
