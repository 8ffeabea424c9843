"""How long a publish waits for room under `max_pending`."""

from collections import Counter
from collections.abc import Sequence

from babelqueue.core.messages import Outgoing


def timeout_for_room(messages: Sequence[Outgoing]) -> float:
    """0 for a batch that would not fit even in an empty queue."""
    sizes = Counter(message.queue for message in messages)
    return min(
        options.timeout if sizes[message.queue] <= options.max_pending else 0
        for message in messages
        if (options := message.options) and options.max_pending
    )
