"""Pages, searches and single messages of a work queue, the same on every broker.

A state is one of `states(app)`. Ask `cost_of_looking` before a look that nobody asked for. Cursors
and refs are opaque, and safe in a URL; one that is malformed raises `ConfigurationError`. Without
a browser a cursor counts messages, so on SQS, which has no order, pages may overlap or leave gaps.
"""

import json
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import closing

from msgspec import Struct

from babelqueue.admin import failures, messages
from babelqueue.admin.deleting import before_deleting
from babelqueue.admin.reading import (
    STEP_SECONDS,
    Cost,
    cost_of_looking,
    dead_letter_queue,
    fingerprint,
    join_ref,
    parse_scan_ref,
    read,
    split_ref,
    states,
)
from babelqueue.admin.views import is_hidden, redacted, redacted_letter
from babelqueue.app import BabelQueue
from babelqueue.core.features import Feature
from babelqueue.core.messages import Delivery
from babelqueue.core.validation import check_choice, check_count, check_queue_name
from babelqueue.envelope.summary import summarize
from babelqueue.exceptions import ConfigurationError, MessageNotFoundError
from babelqueue.redrive import describe
from babelqueue.transports.browser import PAGE_SIZE, Browser, Message

__all__ = [
    "FIELDS",
    "Cost",
    "Details",
    "Listing",
    "cost_of_looking",
    "delete",
    "find",
    "find_near_front",
    "get",
    "page",
    "run_now",
    "search",
    "select",
    "states",
]

FIELDS = ("urn", "id", "trace_id", "payload")
"""What `search` can look in. "payload" is the whole body, with a dead letter's error."""


class Details(Struct, frozen=True, kw_only=True):
    """Text that a message lacks is empty. Times are Unix milliseconds; None is not known."""

    ref: str
    """For `get`, `run_now`, `delete` and `failures.count_chosen`."""
    state: str
    id: str
    urn: str
    trace_id: str
    attempts: int | None
    is_readable: bool
    """False for poison and unsupported versions, which cannot be redriven."""
    body: bytes
    """Exact. For a dead letter, without its `dead_letter` member: poison is as it arrived."""
    headers: Mapping[str, str]
    reason: str
    exception: str
    error: str
    """Why it is dead or unreadable, or else its last error, where the broker keeps that."""
    traceback: str
    original_queue: str
    priority: int | None
    holder: str | None
    created_at: int | None
    failed_at: int | None
    due_at: int | None
    expires_at: int | None
    leased_until: int | None


class Listing(Struct, frozen=True):
    messages: list[Details]
    """If the time ran out it is short, or empty, although there is a cursor."""
    cursor: str | None
    """Pass it back to go on. None at the end."""
    looked_at: int
    """How many messages this step read."""


def page(
    app: BabelQueue,
    queue: str,
    state: str,
    *,
    cursor: str | None = None,
    limit: int = 50,
    use_attempts: bool = False,
) -> Listing:
    """The next to run first; for dead letters, the first in their queue."""
    size = min(check_count("limit", limit) + 1, PAGE_SIZE)
    return _step(app, queue, state, cursor, limit, size, STEP_SECONDS, use_attempts, lambda _: True)


def search(
    app: BabelQueue,
    queue: str,
    state: str,
    text: str,
    *,
    fields: Collection[str] = FIELDS,
    cursor: str | None = None,
    limit: int = 50,
    seconds: float = STEP_SECONDS,
    use_attempts: bool = False,
) -> Listing:
    """One step of a search for `text`, in any case. It ends at `limit` matches or `seconds`."""
    check_count("limit", limit)
    matches = _matcher(app, text, fields)
    return _step(app, queue, state, cursor, limit, PAGE_SIZE, seconds, use_attempts, matches)


def select(
    app: BabelQueue,
    queue: str,
    selection: failures.Selection,
    *,
    cursor: str | None = None,
    limit: int = 50,
    seconds: float = STEP_SECONDS,
) -> Listing:
    """As `search`, for the dead letters that `failures.count` would count."""

    def matches(message: Message) -> bool:
        return selection.matches(redacted_letter(app, message))

    check_count("limit", limit)
    return _step(app, queue, "dead", cursor, limit, PAGE_SIZE, seconds, False, matches)


def find_near_front(app: BabelQueue, queue: str, message_id: str) -> Details | None:
    """As `find`, but it gives each state only a moment, and takes no look that has a cost."""
    for state in ("in_flight", "delayed", "dead", "ready"):
        if message_id.strip() and cost_of_looking(app, state) is Cost.FREE:
            listing = search(app, queue, state, message_id, fields=["id"], seconds=STEP_SECONDS / 4)
            if found := [each for each in listing.messages if each.id == message_id]:
                return found[0]
    return None


def get(app: BabelQueue, queue: str, ref: str, *, use_attempts: bool = False) -> Details:
    """A message from a listing. Raises `MessageNotFoundError` if it has gone."""
    is_dead, own_ref = split_ref(ref)
    if browser := app.transport.browser:
        name = dead_letter_queue(app, queue) if is_dead else check_queue_name(queue)
        message = browser.get(name, own_ref)
        if message and not (is_dead and is_hidden(app, queue, message.body)):
            return _details(message, is_dead)
    else:
        wanted = parse_scan_ref(own_ref)[1]
        state = "dead" if is_dead else "ready"
        with closing(read(app, queue, state, use_attempts=use_attempts)) as found:
            for message, _ in found:
                if message and fingerprint(message.body).hex() == wanted:
                    return _details(message, is_dead)
    raise _gone(queue)


def find(app: BabelQueue, queue: str, message_id: str, *, use_attempts: bool = False) -> Details:
    """By id, in any state. It may read the whole queue: `search` does so in bounded steps."""
    message = messages.inspect(app, queue, message_id, use_attempts=use_attempts)
    return _details(message, message.queue != queue)


def run_now(app: BabelQueue, queue: str, ref: str) -> None:
    """End a message's delay. It still waits for earlier messages with its key."""
    is_dead, own_ref = split_ref(ref)
    browser = _browser(app, "running a delayed message now")
    if is_dead or not browser.end_delay(check_queue_name(queue), own_ref):
        raise MessageNotFoundError(f"that message is no longer delayed on {queue!r}")


def delete(app: BabelQueue, queue: str, ref: str) -> None:
    """Any dead letter; other messages need `Feature.BROWSING`. A running handler is not stopped."""
    is_dead, own_ref = split_ref(ref)
    if is_dead:
        is_deleted = bool(failures.delete(app, failures.count_chosen(app, queue, [ref])))
    else:
        browser = _browser(app, "deleting one waiting message")
        if message := browser.get(check_queue_name(queue), own_ref):
            before_deleting(app, [message.body])
        is_deleted = bool(message) and browser.delete(queue, own_ref)
    if not is_deleted:
        raise _gone(queue)


def _step(
    app: BabelQueue,
    queue: str,
    state: str,
    cursor: str | None,
    limit: int,
    page_size: int,
    seconds: float,
    use_attempts: bool,
    matches: Callable[[Message], bool],
) -> Listing:
    found: list[Details] = []
    looked_at, deadline = 0, 0.0
    source = read(app, queue, state, cursor, page_size=page_size, use_attempts=use_attempts)
    at_least = 0
    if not app.transport.browser:
        # A scan must pass again over what earlier steps read, so each step reads as many more.
        at_least = max(parse_scan_ref(cursor)[0] if cursor else 0, PAGE_SIZE)
    has_moved = False
    with closing(source):
        for message, after in source:
            # From the first answer, or a slow broker would leave time for one message a step.
            deadline = deadline or time.monotonic() + seconds
            is_late = has_moved and looked_at >= at_least and time.monotonic() > deadline
            if is_late or (message and len(found) == limit):
                return Listing(found, cursor, looked_at)
            cursor, has_moved = after, True
            if message:
                looked_at += 1
                if matches(message):
                    found.append(_details(message, state == "dead"))
    return Listing(found, None, looked_at)


def _matcher(app: BabelQueue, text: str, fields: Collection[str]) -> Callable[[Message], bool]:
    for field in fields:
        check_choice("field", field, FIELDS)
    if not (text := text.strip()):
        raise ConfigurationError("the text to search for is blank")
    wanted = text.lower()
    # Producers differ in what they escape: PHP writes \/ for a slash and \u00e9 for é.
    escaped = [json.dumps(each)[1:-1] for each in (text, wanted, text.upper(), text.title())]
    escaped.append(json.dumps(text, ensure_ascii=False)[1:-1])
    spellings = {
        each.lower() for each in (text, *escaped, *(it.replace("/", r"\/") for it in escaped))
    }

    def is_in(body: bytes) -> bool:
        written = body.decode(errors="replace").lower()
        return any(spelling in written for spelling in spellings)

    def matches(message: Message) -> bool:
        if not is_in(message.body):
            return False
        letter = describe(Delivery(message.body, None))
        if "payload" not in fields:
            return any(wanted in getattr(letter, field).lower() for field in fields)
        failure = letter.reason, letter.exception, letter.error, letter.traceback
        return is_in(letter.body) or any(wanted in redacted(app, it).lower() for it in failure)

    return matches


def _details(message: Message, is_dead: bool) -> Details:
    letter = describe(Delivery(message.body, None, message.headers))
    return Details(
        ref=join_ref(is_dead, message.ref),
        state="dead" if is_dead and message.state == "ready" else message.state,
        id=letter.id,
        urn=letter.urn,
        trace_id=letter.trace_id,
        attempts=letter.attempts,
        is_readable=letter.envelope is not None,
        body=letter.body if is_dead else message.body,
        headers=message.headers,
        reason=letter.reason,
        exception=letter.exception,
        error=letter.error or message.last_error or "",
        traceback=letter.traceback,
        original_queue=letter.original_queue,
        priority=message.priority,
        holder=message.holder,
        created_at=summarize(letter.body).created_at,
        failed_at=letter.failed_at,
        due_at=message.due_at,
        expires_at=message.expires_at,
        leased_until=message.leased_until,
    )


def _browser(app: BabelQueue, needed_by: str) -> Browser:
    if app.transport.browser is None:
        raise app.transport.traits.unsupported(Feature.BROWSING, needed_by)
    return app.transport.browser


def _gone(queue: str) -> MessageNotFoundError:
    return MessageNotFoundError(
        f"that message has left its place on {queue!r}: it was handled, moved or deleted"
    )
