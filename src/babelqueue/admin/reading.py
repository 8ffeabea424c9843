"""Reads a queue's messages in one state from a cursor, whether or not its broker can browse."""

import hashlib
from collections.abc import Generator
from contextlib import closing
from enum import StrEnum
from itertools import islice

from babelqueue.admin.queues import exists, require_queue
from babelqueue.admin.views import is_hidden
from babelqueue.app import BabelQueue
from babelqueue.core.messages import Delivery
from babelqueue.core.validation import check_choice, check_queue_name
from babelqueue.exceptions import ConfigurationError, UnsupportedError
from babelqueue.transports.browser import PAGE_SIZE, STATES, Index, Message, bad_ref, parse_ref

STEP_SECONDS = 0.1
"""How long one step of a search, a grouping or a count reads for."""
USES_ATTEMPTS = "on SQS a look at waiting messages uses up one of their attempts"


class Cost(StrEnum):
    """What a look costs. Each value can be shown to an operator."""

    FREE = "it changes nothing"
    SLOW = "it changes nothing, but it can take some seconds"
    HOLDS = "it hides the messages from workers meanwhile, and can change their order"
    USES_ATTEMPTS = "it uses up one attempt of each message that is read"


class UsesAttemptsError(UnsupportedError):
    """Reading the waiting messages would use their attempts, and the caller did not allow it."""


class OwnDeadLetterQueueError(ConfigurationError):
    """The work queue was named as its own dead-letter queue, so its jobs would pass for dead."""


def states(app: BabelQueue) -> tuple[str, ...]:
    """Those whose messages this broker can list."""
    browser = app.transport.browser
    return (*(browser.states if browser else ["ready"]), "dead")


def cost_of_looking(app: BabelQueue, state: str) -> Cost | None:
    """None if the broker cannot list that state. It asks the broker nothing."""
    transport = app.transport
    if state not in states(app):
        return None
    if transport.browser:
        return Cost.FREE
    if transport.traits.counts_receives and state != "dead":
        return Cost.USES_ATTEMPTS
    return Cost.HOLDS if transport.admin.scan_holds_messages else Cost.SLOW


def dead_letter_queue(app: BabelQueue, queue: str) -> str:
    if (name := app.dead_letter_queue_of(queue)) == queue:
        raise OwnDeadLetterQueueError(f"{queue!r} cannot be its own dead-letter queue")
    return name


def read(
    app: BabelQueue,
    queue: str,
    state: str,
    after: str | None = None,
    *,
    page_size: int = PAGE_SIZE,
    use_attempts: bool = False,
) -> Generator[tuple[Message | None, str], None, None]:
    """Each message of a work queue, with the cursor that follows it. Close it if you stop early.

    In place of a message there may be None, so that a caller can stop during a long gap.
    """
    check_choice("state", state, (*STATES, "dead"))
    if (cost := cost_of_looking(app, state)) is None:
        raise UnsupportedError(
            f"{app.transport.traits.name} cannot list {state.replace('_', '-')} messages"
        )
    if cost is Cost.USES_ATTEMPTS and not use_attempts:
        raise UsesAttemptsError(USES_ATTEMPTS)
    if state == "dead":
        letters = _read(app, queue, dead_letter_queue(app, queue), "ready", after, page_size)
        return _without_hidden(app, queue, letters)
    return _read(app, queue, check_queue_name(queue), state, after, page_size)


def scan_ready(app: BabelQueue, queue: str) -> Generator[Delivery, None, None]:
    """Close the generator if you stop early, so that the scan gives back what it holds."""
    with app.transport.admin.scan(queue) as scan:
        for batch in scan:
            yield from batch


def fingerprint(body: bytes) -> bytes:
    return hashlib.blake2b(body, digest_size=8).digest()


def parse_scan_ref(ref: str) -> tuple[int, str]:
    """Without a browser, a ref is how many messages were read up to it, and its fingerprint."""
    return parse_ref(ref, tuple[Index, str])


def _without_hidden(
    app: BabelQueue, queue: str, letters: Generator[tuple[Message | None, str], None, None]
) -> Generator[tuple[Message | None, str], None, None]:
    with closing(letters):
        for message, cursor in letters:
            yield None if message and is_hidden(app, queue, message.body) else message, cursor


def _read(
    app: BabelQueue, work_queue: str, queue: str, state: str, after: str | None, page_size: int
) -> Generator[tuple[Message | None, str], None, None]:
    if browser := app.transport.browser:
        while (page := browser.page(queue, state, after, page_size)).messages or page.cursor:
            for message in page.messages:
                yield message, message.ref
            if (after := page.cursor) is None:
                return
            yield None, after
        return
    if exists(app, queue) is False:  # A dead-letter queue may not be there until its first use.
        require_queue(app, work_queue)
        return
    passed = parse_scan_ref(after)[0] if after else 0
    with closing(scan_ready(app, queue)) as deliveries:
        for count, delivery in islice(enumerate(deliveries, 1), passed, None):
            ref = f"{count}~{fingerprint(delivery.body).hex()}"
            yield Message(queue, state, delivery.body, delivery.headers, ref), ref


def join_ref(is_dead: bool, ref: str) -> str:
    """A ref that also says which of a work queue and its dead-letter queue the message is on."""
    return f"{'dead' if is_dead else 'live'}~{ref}"


def split_ref(ref: str) -> tuple[bool, str]:
    side, _, rest = ref.partition("~")
    if side not in ("dead", "live"):
        raise bad_ref(ref)
    return side == "dead", rest
