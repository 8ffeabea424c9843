"""Lists and finds messages without consuming them."""

from collections.abc import Generator
from contextlib import closing

from msgspec.structs import replace

from babelqueue.admin.progress import OnProgress, ignore_progress
from babelqueue.admin.queues import exists, require_queue
from babelqueue.admin.reading import USES_ATTEMPTS, read
from babelqueue.app import BabelQueue
from babelqueue.envelope.summary import summarize
from babelqueue.exceptions import MessageNotFoundError
from babelqueue.transports.browser import Message


class NotSearchedError(MessageNotFoundError):
    """No dead letter has the id, and searching the waiting messages would use their attempts."""


def peek(
    app: BabelQueue, queue: str, state: str = "ready", *, use_attempts: bool = False
) -> Generator[Message, None, None]:
    """The messages in that state, the next first. Close the generator if you stop early."""
    source = read(app, queue, state.replace("-", "_"), use_attempts=use_attempts)

    def messages() -> Generator[Message, None, None]:
        with closing(source):
            yield from (message for message, _ in source if message)

    return messages()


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
        raise NotSearchedError(f"{dead_letters!r} has no such id, and {USES_ATTEMPTS}")
    unseen = "" if app.transport.browser else "; a delayed or in-flight message cannot be seen"
    raise MessageNotFoundError(
        f"neither {queue!r} nor {dead_letters!r} has the id {message_id!r}{unseen}"
    )


def _find(app: BabelQueue, queue: str, message_id: str, on_progress: OnProgress) -> Message | None:
    if browser := app.transport.browser:
        return browser.find(queue, message_id)
    with closing(peek(app, queue, use_attempts=True)) as messages:
        for message in messages:
            if summarize(message.body).id == message_id:
                return message
            on_progress(1)
    return None
