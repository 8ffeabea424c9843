"""Lists and finds messages without consuming them."""

from collections.abc import Generator, Mapping
from contextlib import closing, suppress

from msgspec import Struct
from msgspec.structs import replace

from babelqueue.admin.maintenance import require_storage
from babelqueue.admin.progress import OnProgress, ignore_progress
from babelqueue.admin.queues import can_browse, exists, require_queue
from babelqueue.app import BabelQueue
from babelqueue.core.messages import Delivery
from babelqueue.envelope.summary import summarize
from babelqueue.exceptions import MessageNotFoundError, UnsupportedError
from babelqueue.transports.storage import StoredMessage

_USES_ATTEMPTS = "on SQS a look at waiting messages uses up one of their attempts"


class Message(Struct, frozen=True):
    """Times are Unix milliseconds. Only a broker with browsing knows the fields after `headers`."""

    queue: str
    state: str
    body: bytes
    headers: Mapping[str, str]
    priority: int | None = None
    last_error: str | None = None
    holder: str | None = None
    due_at: int | None = None
    expires_at: int | None = None
    leased_until: int | None = None


class UsesAttemptsError(UnsupportedError):
    """Reading the waiting messages would use their attempts, and the caller did not allow it."""


class NotSearchedError(MessageNotFoundError):
    """No dead letter has the id, and searching the waiting messages would use their attempts."""


def peek(
    app: BabelQueue, queue: str, state: str = "ready", *, use_attempts: bool = False
) -> Generator[Message, None, None]:
    """The messages in that state, the next first. Close the generator if you stop early."""
    if app.transport.traits.counts_receives and not use_attempts:
        raise UsesAttemptsError(_USES_ATTEMPTS)
    return _ready(app, queue) if state == "ready" else _stored(app, queue, state)


def inspect(
    app: BabelQueue,
    queue: str,
    message_id: str,
    *,
    use_attempts: bool = False,
    on_progress: OnProgress = ignore_progress,
) -> Message:
    """The message with that id, on the queue or among its dead letters."""
    require_queue(app, queue)
    dead_letters = app.dead_letter_queue_of(queue)
    may_search = use_attempts or not app.transport.traits.counts_receives
    if may_search and (found := _find(app, queue, message_id, on_progress)):
        return found
    has_dead_letters = exists(app, dead_letters) is not False
    if has_dead_letters and (found := _find(app, dead_letters, message_id, on_progress)):
        return replace(found, state="dead") if found.state == "ready" else found
    if not may_search:
        raise NotSearchedError(f"{dead_letters!r} has no such id, and {_USES_ATTEMPTS}")
    unseen = "" if can_browse(app) else "; a delayed or in-flight message cannot be seen"
    raise MessageNotFoundError(
        f"neither {queue!r} nor {dead_letters!r} has the id {message_id!r}{unseen}"
    )


def scan_ready(app: BabelQueue, queue: str) -> Generator[Delivery, None, None]:
    """Close the generator if you stop early, so that the scan gives back what it holds."""
    with app.transport.admin.scan(queue) as scan:
        for batch in scan:
            yield from batch


def _ready(app: BabelQueue, queue: str) -> Generator[Message, None, None]:
    require_queue(app, queue)
    with closing(scan_ready(app, queue)) as deliveries:
        for delivery in deliveries:
            yield Message(queue, "ready", delivery.body, delivery.headers)


def _stored(app: BabelQueue, queue: str, state: str) -> Generator[Message, None, None]:
    storage, after = require_storage(app, f"listing {state} messages"), 0
    while page := storage.messages(queue, state.replace("-", "_"), after=after):
        yield from map(_from_storage, page)
        after = page[-1].position


def _find(app: BabelQueue, queue: str, message_id: str, on_progress: OnProgress) -> Message | None:
    if can_browse(app):
        with suppress(MessageNotFoundError):
            return _from_storage(app.storage.inspect(queue, message_id))
        return None
    with closing(scan_ready(app, queue)) as deliveries:
        for delivery in deliveries:
            if summarize(delivery.body).id == message_id:
                return Message(queue, "ready", delivery.body, delivery.headers)
            on_progress(1)
    return None


def _from_storage(it: StoredMessage) -> Message:
    times = it.due_at, it.expires_at, it.leased_until
    return Message(
        *(it.queue, it.state, it.body, it.headers, it.priority, it.last_error, it.holder),
        *(None if seconds is None else int(seconds * 1000) for seconds in times),
    )
