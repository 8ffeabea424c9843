"""Pops one message, and settles it later by its receipt, perhaps from another process."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from babelqueue.admin.deleting import before_deleting
from babelqueue.admin.queues import require_queue
from babelqueue.app import BabelQueue
from babelqueue.core.messages import Action, Delivery, Settlement
from babelqueue.envelope.expiry import seconds_late
from babelqueue.envelope.reading import Envelope, read
from babelqueue.exceptions import (
    BabelQueueError,
    ConfigurationError,
    MessageNotFoundError,
    UnsupportedError,
    seconds,
)
from babelqueue.transports.browser import Message
from babelqueue.transports.session import Session

_JOIN_SECONDS = 15.0
"""How long a broker may take to give a new consumer the messages that are ready."""


class InvalidReceiptError(ConfigurationError):
    """The text is not a receipt from this kind of broker."""


@contextmanager
def pop(
    app: BabelQueue, queue: str, *, wait: float | None = None, then_ack: bool = False
) -> Iterator[tuple[Message, str | None]]:
    """Reserve one message, and give it with its receipt. If the block raises, it is released.

    With `then_ack` there is no receipt, and the message is removed when the block ends.
    """
    with _session(app, queue, needs_receipts=not then_ack) as session:
        if wait is None:
            wait = _JOIN_SECONDS if app.transport.admin.count(queue).ready else 0
        deadline = time.monotonic() + wait
        while not (delivery := _reserve_unexpired(session, min(wait, 1))):
            if time.monotonic() >= deadline:
                raise MessageNotFoundError(f"{queue!r} gave no message")
        receipt = None if then_ack else session.write_receipt(delivery)
        try:
            yield Message(queue, "in_flight", delivery.body, delivery.headers), receipt
        except BaseException:
            with suppress(BabelQueueError):
                session.settle_now(Settlement(Action.RELEASE, delivery))
            raise
        if then_ack:
            before_deleting(app, [delivery.body])
            session.settle_now(Settlement(Action.ACK, delivery))


def ack(app: BabelQueue, queue: str, receipt: str) -> None:
    """Remove a popped message. Raises `LeaseLostError` if the receipt no longer holds it."""
    _settle(app, queue, receipt, Action.ACK)


def release(app: BabelQueue, queue: str, receipt: str, delay: float = 0) -> None:
    """Give a popped message back unchanged. Raises as `ack` does."""
    _settle(app, queue, receipt, Action.RELEASE, seconds("the delay", delay))


def _reserve_unexpired(session: Session, wait: float) -> Delivery | None:
    """It drops expired messages on its way, as a worker would."""
    while reserved := session.reserve(1, wait):
        (delivery,) = reserved
        envelope = read(delivery.body)
        if not isinstance(envelope, Envelope) or seconds_late(envelope, time.time()) is None:
            return delivery
        session.settle_now(Settlement(Action.ACK, delivery))
    return None


def _settle(app: BabelQueue, queue: str, receipt: str, action: Action, delay: float = 0) -> None:
    with _session(app, queue, needs_receipts=True) as session:
        try:
            delivery = session.adopt_receipt(receipt)
        except ValueError:
            broker = app.transport.traits.name
            raise InvalidReceiptError(f"that is not a receipt from a pop on {broker}") from None
        if action is Action.ACK:
            before_deleting(app, [delivery.body])
        session.settle_now(Settlement(action, delivery, delay=delay))


@contextmanager
def _session(app: BabelQueue, queue: str, needs_receipts: bool) -> Iterator[Session]:
    require_queue(app, queue)
    with closing(Session(app.transport, queue)) as session:
        if needs_receipts and not session.has_lasting_receipts():
            raise UnsupportedError(
                f"on {app.transport.traits.name} a receipt ends with the command that got it, "
                "so nothing was done; 'peek' looks, and 'pop --ack' takes a message for good"
            )
        yield session
