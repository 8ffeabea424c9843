"""The options of `publish`, and their checks."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Literal, TypedDict

from babelqueue.core.messages import EnqueueOptions, JobOptions
from babelqueue.core.validation import check_choice, check_flag, check_text
from babelqueue.envelope.rules import INT64_MAX
from babelqueue.envelope.text import has_text, to_bytes
from babelqueue.exceptions import ConfigurationError, InvalidPayloadError, seconds


class PublishOptions(TypedDict, total=False):
    queue: str | None
    trace_id: str | None
    """By default that of the message being handled, or else a new one."""
    delay: float | timedelta | None
    key: str | bytes | None
    """Messages with the same key run one at a time, in order."""
    headers: Mapping[str, str] | None
    meta: Mapping[str, Any] | None
    connection: object
    """Your database connection or session. The message commits or rolls back with it."""
    track: bool | None
    """Whether to record it as queued. By default, if this app's handler of the URN is tracked."""
    debounce_key: str | None
    """Of the waiting messages with this key, queue and URN, only the newest runs."""
    priority: int | None
    """Higher runs first. Any but 0 needs a feature of the broker, as do `dedupe_key` and `id`."""
    ttl: float | timedelta | None
    """How long after the publish it may still be handled."""
    dedupe_key: str | None
    id: str | None
    on_conflict: Literal["raise", "ignore", "replace"] | None
    timeout: float | timedelta | None
    """How long to wait for room under the app's `max_pending`."""


DEFAULT_TIMEOUT = 30.0
"""Seconds to wait for room. Finite, since a handler may publish to its own full queue."""

_KNOWN = PublishOptions.__optional_keys__
_ENQUEUE_OPTIONS = ("priority", "ttl", "dedupe_key", "id", "on_conflict", "timeout")
_DEFAULTS = EnqueueOptions(timeout=DEFAULT_TIMEOUT)
_MAX_PRIORITY = INT64_MAX >> 32


def refuse_unknown(options: PublishOptions) -> None:
    if not _KNOWN.issuperset(options):
        raise ConfigurationError(
            f"publish has no option {min(options.keys() - _KNOWN)!r}; "
            f"its options are {', '.join(sorted(_KNOWN))}"
        )


def key_bytes(key: str | bytes) -> bytes:
    if not isinstance(key, str | bytes):
        raise ConfigurationError(f"key must be text or bytes, not {type(key).__name__}")
    try:
        return to_bytes(key)
    except InvalidPayloadError:
        raise ConfigurationError("key has a lone surrogate, which UTF-8 cannot hold") from None


def enqueue_options(options: PublishOptions, max_pending: int | None) -> EnqueueOptions | None:
    if max_pending is None and all(options.get(name) is None for name in _ENQUEUE_OPTIONS):
        return None
    priority, ttl, timeout = options.get("priority"), options.get("ttl"), options.get("timeout")
    priority = 0 if priority is None else priority
    own_id, on_conflict = _text("id", options.get("id")), options.get("on_conflict")
    if not isinstance(priority, int) or abs(priority) > _MAX_PRIORITY:
        raise ConfigurationError(f"priority must be a 32-bit whole number, not {priority!r}")
    if ttl is not None and not seconds("ttl", ttl):
        raise ConfigurationError(
            "ttl must be above 0; leave it out for a message that never expires"
        )
    if on_conflict is not None:
        check_choice("on_conflict", on_conflict, ("raise", "ignore", "replace"))
        if own_id is None:
            raise ConfigurationError("on_conflict needs an id to conflict on")
    if timeout is not None and max_pending is None:
        raise ConfigurationError("timeout waits for room, so it needs the app's max_pending")
    checked = EnqueueOptions(
        priority=priority,
        ttl=None if ttl is None else seconds("ttl", ttl),
        dedupe_key=_text("dedupe_key", options.get("dedupe_key")),
        own_id=own_id,
        on_conflict=on_conflict or "raise",
        max_pending=max_pending,
        timeout=DEFAULT_TIMEOUT if timeout is None else seconds("timeout", timeout),
    )
    return unless_default(checked)


def job_options(options: PublishOptions) -> JobOptions | None:
    track, debounce_key = options.get("track"), options.get("debounce_key")
    if track is None and debounce_key is None:
        return None
    if debounce_key is not None and options.get("dedupe_key") is not None:
        raise ConfigurationError(
            "debounce_key keeps the newest message and dedupe_key the oldest; choose one"
        )
    return JobOptions(track and check_flag("track", track), _text("debounce_key", debounce_key))


def unless_default(options: EnqueueOptions) -> EnqueueOptions | None:
    """None if they ask for nothing, which lets a transport take its fastest path."""
    return None if options == _DEFAULTS else options


def _text(name: str, value: str | None) -> str | None:
    if value is not None and not has_text(value := check_text(name, value)):
        raise ConfigurationError(f"{name} must not be blank; leave it out, or pass None")
    return value
