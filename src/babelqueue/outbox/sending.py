"""Sends one batch of rows, and says which of them failed and why."""

from collections.abc import Sequence

from msgspec import Struct

from babelqueue.envelope.summary import summarize
from babelqueue.envelope.text import to_bytes
from babelqueue.exceptions import BabelQueueError, PublishError
from babelqueue.outbox.store import OutboxRecord
from babelqueue.schema.cleartext import refuse_cleartext
from babelqueue.transports.base import Transport
from babelqueue.transports.messages import Outgoing
from babelqueue.worker.policy import text_of

_MOST_FAILING_QUEUES = 3
_GOLDEN_RATIO = 0.618034
"""Its multiples spread evenly, so that a long run of bad rows is soon stepped over."""


class Unsent(Struct):
    """Rows that failed for one reason."""

    records: list[OutboxRecord]
    error: str
    is_refused: bool
    """This transport can never carry them, as opposed to a broker that did not confirm them."""


def send(transport: Transport, records: Sequence[OutboxRecord]) -> list[Unsent]:
    unsent, accepted, messages = [], [], []
    for record in records:
        try:
            body = to_bytes(record.body)
            message = Outgoing(record.queue, body, summarize(body))
            transport.check(message)
            refuse_cleartext(body)
        except BabelQueueError as error:
            unsent.append(Unsent([record], describe(error), is_refused=True))
        else:
            accepted.append(record)
            messages.append(message)
    if not messages:
        return unsent
    try:
        transport.send(messages)
    except Exception as error:
        named = error.unconfirmed if isinstance(error, PublishError) else []
        positions = named or list(range(len(messages)))
        attempts = max(accepted[at].attempts for at in positions)
        if attempts and len(positions) > 1:
            positions = _send_singly(transport, messages, positions, attempts)
        if positions:
            unsent.append(Unsent([accepted[at] for at in positions], describe(error), False))
    return unsent


def describe(error: Exception) -> str:
    # PostgreSQL's text cannot hold NUL.
    return f"{type(error).__name__}: {text_of(error)}".replace("\0", r"\x00")


def _send_singly(
    transport: Transport, messages: list[Outgoing], positions: list[int], attempts: int
) -> list[int]:
    """Free the rows of a batch that one of them keeps spoiling, and return those that are left.

    A failure ends its queue's turn, so an outage costs few calls. Each attempt starts elsewhere.
    """
    start = int(attempts * _GOLDEN_RATIO % 1 * len(positions))
    turns = positions[start:] + positions[:start]
    failing: set[str] = set()
    left = set(positions)
    for at in turns:
        if messages[at].queue not in failing and len(failing) < _MOST_FAILING_QUEUES:
            try:
                transport.send([messages[at]])
            except Exception:
                failing.add(messages[at].queue)
            else:
                left.remove(at)
    return sorted(left)
