"""An app as one operator sees it: where a queue's dead letters are, and what of them is shown."""

from collections.abc import Callable, Collection
from dataclasses import replace

from babelqueue.app import BabelQueue
from babelqueue.core.messages import Delivery
from babelqueue.redrive import DeadLetter, describe
from babelqueue.transports.browser import Message


class DeadLetterView(BabelQueue):
    """`app`, on the same connections, but with its dead letters in `dead_letter_queue`."""

    def __init__(
        self,
        app: BabelQueue,
        dead_letter_queue: str,
        origins: Collection[str] = (),
        redact: Callable[[str], str] = str,
    ) -> None:
        """With `origins`, dead letters from other queues can be neither read nor changed.

        `redact` gives what may be shown of an error. Filters, searches and groups see only that,
        since they would otherwise confirm a guess at the rest.
        """
        vars(self).update(vars(app))
        self.dead_letter_queue = dead_letter_queue
        self.origins = origins
        self.redact = redact

    def dead_letter_queue_of(self, queue: str) -> str:
        return self.dead_letter_queue


def is_hidden(app: BabelQueue, queue: str, dead_letter: bytes) -> bool:
    if not (isinstance(app, DeadLetterView) and app.origins):
        return False
    if origin := describe(Delivery(dead_letter, None)).original_queue:
        return origin not in app.origins
    # In a dead-letter queue that may be shared, it could be from anywhere.
    return app.dead_letter_queue != app.transport.dead_letter_queue(queue)


def redacted(app: BabelQueue, text: str) -> str:
    return app.redact(text) if isinstance(app, DeadLetterView) else text


def redacted_letter(app: BabelQueue, message: Message) -> DeadLetter:
    """To filter or group by. Only its `error` is redacted."""
    letter = describe(Delivery(message.body, None, message.headers))
    error = redacted(app, letter.error)
    return letter if error == letter.error else replace(letter, error=error)
