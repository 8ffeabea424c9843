"""Reads dead letters, and sends them back to work."""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from babelqueue.core.features import Feature
from babelqueue.core.messages import NO_DUPLICATES, REASON_HEADER, Delivery, Outgoing
from babelqueue.core.signatures import is_async
from babelqueue.core.validation import check_queue_name
from babelqueue.envelope import records
from babelqueue.envelope.reading import Envelope, Poison, read
from babelqueue.envelope.reemit import reemit
from babelqueue.envelope.rules import SCHEMA_VERSION
from babelqueue.envelope.summary import Summary, summarize
from babelqueue.envelope.text import bounded, has_text
from babelqueue.exceptions import (
    ConfigurationError,
    PublishError,
    UnsupportedError,
    seconds,
    unconfirmed,
)
from babelqueue.publishing.publisher import publisher_of
from babelqueue.replay import HEADER_REPLAY_BYPASS
from babelqueue.transports.admin import Scan
from babelqueue.transports.base import Transport

MAX_ITEMS = 10_000
NOT_SELECTED = "not selected"
DRY_RUN = "dry run"
UNREADABLE = "no handler could read it"
_NAME_IN_USE = "its queue already has a message with its id or dedupe_key"


@dataclass(frozen=True, slots=True, kw_only=True)
class DeadLetter:
    """What a dead letter says, in any of its shapes. Text that it lacks is empty."""

    id: str
    trace_id: str
    urn: str
    reason: str
    """Ours are "failed", "unknown_urn", "poison" and "unsupported_version"."""
    error: str = field(repr=False)
    exception: str
    traceback: str = field(repr=False)
    failed_at: int | None
    """In Unix milliseconds."""
    attempts: int | None
    original_queue: str
    """Where it failed or, if no record says so, where it was first published."""
    body: bytes = field(repr=False)
    """Without the `dead_letter` member. For poison, the bytes that arrived."""
    envelope: dict[str, Any] | None = field(repr=False)
    """Decoded, with its `dead_letter` member. None for poison and unsupported versions."""


@dataclass(slots=True)
class RedriveItem:
    message_id: str
    trace_id: str
    urn: str
    reason: str
    """Why it was dead-lettered."""
    from_queue: str
    to: str = ""
    """Where it went, or would go in a dry run."""
    redriven: bool = False
    bypassed: bool = False
    why_skipped: str = ""


@dataclass(slots=True)
class RedriveResult:
    redriven: int = 0
    skipped: int = 0
    items: list[RedriveItem] = field(default_factory=list)
    """The first `MAX_ITEMS` only. `iter_redrive` gives them all."""


def describe(delivery: Delivery) -> DeadLetter:
    """Never raises, whatever the body holds."""
    body, block = records.unpack(delivery.body)
    strict = read(body)
    # PHP's `[]` payload counts as readable, since the app may now be set to accept it.
    found = read(body, empty_array_as_object=True) if isinstance(strict, Poison) else strict
    members = found.as_dict() if isinstance(found, Envelope) else found.members or {}
    meta = members["meta"] if isinstance(members.get("meta"), dict) else {}
    noted = delivery.headers.get(REASON_HEADER, "")
    reason = _text(block, "reason") or ("failed" if noted else "")
    error = _text(block, "error") or noted
    version = delivery.version if has_text(delivery.version) else None
    if version in (None, str(SCHEMA_VERSION)):
        version = str(_integer(meta, "schema_version", SCHEMA_VERSION))
    if not block and version != str(SCHEMA_VERSION):
        reason = "unsupported_version"
        error = f"schema version {bounded(version, 40)!r} is not supported"
    elif isinstance(strict, Poison) and (isinstance(found, Poison) or not reason):
        reason, error = "poison", error or strict.cause
    is_readable = isinstance(found, Envelope) and reason != "unsupported_version"
    return DeadLetter(
        id=_text(meta, "id"),
        trace_id=_text(members, "trace_id"),
        urn=_text(members, "job"),
        reason=reason,
        error=error,
        exception=_text(block, "exception"),
        traceback=_text(block, "traceback"),
        failed_at=_integer(block, "failed_at"),
        attempts=_integer(block, "attempts", _integer(members, "attempts")),
        original_queue=_text(block, "original_queue") or _text(meta, "queue"),
        body=body,
        envelope=members | ({"dead_letter": block} if block else {}) if is_readable else None,
    )


def redrive(
    transport: Transport,
    dlq: str,
    *,
    to_queue: str | None = None,
    max: int = 0,
    dry_run: bool = False,
    select: Callable[[dict[str, Any]], object] | None = None,
    bypass: bool = False,
    timeout: float = 1.0,
) -> RedriveResult:
    """Move dead letters to their original queues, or to `to_queue`, with no attempts used.

    `select` gets each decoded envelope, and `max` counts those that go; 0 means all.
    """
    _check_filter(select)

    def where(letter: DeadLetter) -> object:
        return select is None or letter.envelope is None or select(letter.envelope)

    result = RedriveResult()
    for item in iter_redrive(
        transport,
        dlq,
        to_queue=to_queue,
        max=max,
        dry_run=dry_run,
        where=where,
        bypass=bypass,
        timeout=timeout,
    ):
        result.redriven += item.redriven
        result.skipped += not item.redriven
        if len(result.items) < MAX_ITEMS:
            result.items.append(item)
    return result


def iter_redrive(
    transport: Transport,
    dlq: str,
    *,
    to_queue: str | None = None,
    max: int = 0,
    dry_run: bool = False,
    where: Callable[[DeadLetter], object] | None = None,
    bypass: bool = False,
    timeout: float = 1.0,
) -> Generator[RedriveItem, None, None]:
    """As `redrive`, with an item for each dead letter once its batch has moved.

    `where` gets every `DeadLetter`, poison included. Close the generator if you stop early.
    """

    def scan() -> Scan:
        return transport.admin.scan(dlq, seconds("timeout", timeout))

    return redrive_scan(transport, dlq, scan, to_queue, max, dry_run, where, bypass)


def redrive_scan(
    transport: Transport,
    dlq: str,
    open_scan: Callable[[], Scan],
    to_queue: str | None,
    max: int,
    dry_run: bool,
    where: Callable[[DeadLetter], object] | None,
    bypass: bool,
) -> Generator[RedriveItem, None, None]:
    """As `iter_redrive`, for the dead letters that a scan of the caller's gives."""
    _check_arguments(transport, dlq, to_queue, max, bypass)
    _check_filter(where)
    matched = 0
    with open_scan() as scan:
        for batch in scan:
            items: dict[Delivery, RedriveItem] = {}
            copies: dict[Delivery, Outgoing] = {}
            for delivery in batch:
                letter = describe(delivery)
                item = RedriveItem(letter.id, letter.trace_id, letter.urn, letter.reason, dlq)
                items[delivery] = item
                if where and not where(letter):
                    item.why_skipped = NOT_SELECTED
                    continue
                copy = _copy(transport, delivery, letter, dlq, to_queue, bypass)
                if isinstance(copy, str):
                    item.why_skipped = copy
                    continue
                item.to, item.why_skipped = copy.queue, DRY_RUN if dry_run else ""
                copies[delivery] = copy
                matched += 1
                if matched == max:
                    break
            yield from _move(transport, scan, {} if dry_run else copies, items, bypass)
            if max and matched == max:
                return


def _copy(
    transport: Transport,
    delivery: Delivery,
    letter: DeadLetter,
    dlq: str,
    to_queue: str | None,
    bypass: bool,
) -> Outgoing | str:
    """The message to send, or why there is none."""
    if letter.envelope is None:
        return f"{UNREADABLE}: {letter.error or letter.reason}"
    queue = to_queue or letter.original_queue
    if queue in ("", dlq):
        return "it does not say which queue it came from; name one to send it to"
    headers = {
        name: value
        for name, value in delivery.headers.items()
        if name not in (REASON_HEADER, HEADER_REPLAY_BYPASS)
    }
    if bypass:
        headers[HEADER_REPLAY_BYPASS] = "1"
    try:
        body = reemit(letter.body, 0, keeps_expiry=False)
        key = delivery.key if Feature.ORDERED_KEYS in transport.traits.features else None
        # Checked with an empty summary, so that the broker reserves no room for its attributes:
        # another producer may have filled that room with headers, which take precedence.
        transport.check(Outgoing(queue, body, Summary(), headers, key))
        return Outgoing(queue, body, summarize(body), headers, key)
    except (ValueError, RecursionError) as refusal:
        return str(refusal)


def _move(
    transport: Transport,
    scan: Scan,
    copies: Mapping[Delivery, Outgoing],
    items: Mapping[Delivery, RedriveItem],
    bypass: bool,
) -> Iterator[RedriveItem]:
    """Confirmed copies have their originals removed even if others fail, so none goes twice."""
    confirmed, failure, duplicates = list(copies), None, NO_DUPLICATES
    publisher = publisher_of(transport)
    revive = publisher.reviving(list(copies.values())) if publisher and copies else None
    try:
        if copies:
            duplicates = scan.forward(copies, transport) or NO_DUPLICATES
    except PublishError as error:
        failure, in_doubt = error, set(unconfirmed(error, len(copies)))
        confirmed = [delivery for at, delivery in enumerate(copies) if at not in in_doubt]
        for delivery in copies.keys() - confirmed:
            items[delivery].why_skipped = "its copy was not confirmed"
    for position in duplicates:
        items[confirmed[position]].why_skipped = _NAME_IN_USE
    if confirmed := [delivery for at, delivery in enumerate(confirmed) if at not in duplicates]:
        if revive:
            revive([copies[delivery] for delivery in confirmed])
        scan.remove(confirmed)
    for delivery in confirmed:
        items[delivery].redriven, items[delivery].bypassed = True, bypass
    yield from items.values()
    if failure:
        raise failure


def _check_arguments(
    transport: Transport, dlq: str, to_queue: str | None, limit: int, bypass: bool
) -> None:
    if not isinstance(transport, Transport):
        raise ConfigurationError(
            f"redrive needs a transport, such as app.transport, not {type(transport).__name__}"
        )
    check_queue_name(dlq)
    if to_queue is not None and check_queue_name(to_queue) == dlq:
        raise ConfigurationError(f"cannot redrive {dlq!r} to itself; name another queue")
    if type(limit) is not int or limit < 0:
        raise ConfigurationError(f"max must be a whole number, or 0 for all, not {limit!r}")
    if bypass and not transport.traits.headers:
        raise UnsupportedError(
            f"{transport.traits.name} has no room for the header that marks a replay, so "
            "handlers would repeat their effects; leave bypass out"
        )


def _check_filter(function: Callable[..., object] | None) -> None:
    # A coroutine is true, so an async filter would select everything.
    if function is not None and (not callable(function) or is_async(function)):
        raise ConfigurationError("a redrive's filter must be a plain function, not an async one")


def _text(members: Mapping[str, Any], name: str) -> str:
    value = members.get(name)
    return value if has_text(value) else ""


def _integer(members: Mapping[str, Any], name: str, default: int | None = None) -> int | None:
    value = members.get(name)
    return value if type(value) is int else default
