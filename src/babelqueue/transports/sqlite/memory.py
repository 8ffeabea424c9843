"""`memory://`: the embedded queue with no file, which can take on another broker's limits."""

from collections.abc import Sequence
from urllib.parse import urlencode

from msgspec.structs import replace

from babelqueue.core.features import Feature
from babelqueue.core.messages import Outgoing
from babelqueue.envelope.summary import Summary
from babelqueue.exceptions import ConfigurationError
from babelqueue.transports.base import Transport
from babelqueue.transports.consumer import Consumer
from babelqueue.transports.registry import transport_for
from babelqueue.transports.sqlite.storage import SqliteStorage
from babelqueue.transports.sqlite.transport import SqliteTransport

# What a URL needs after :// to be well formed, by the end of its scheme. It is never connected to.
_ADDRESSES = {
    "sqlite": "",
    "memory": "",
    "sqs": "",
    "unix": "/unused.sock",
    "socket": "/unused.sock",
    "sentinel": "localhost/unused",
}


class InMemoryTransport(SqliteTransport):
    """The same engine with no file. Its messages last as long as this object.

    With `?like=SCHEME`, that broker's own transport checks each message, and names the queues.
    """

    def __init__(self, url: str = "memory://", *, like: Transport | None = None) -> None:
        super().__init__(url)
        self._like = like
        self._engine_storage = SqliteStorage(self._database)
        if self._options.like is not None:
            self._like = _unconnected(self._options.like, self._options.like_options)
        if self._like is None:
            return
        theirs = self._like.traits
        self.traits = replace(
            self.traits,
            name=theirs.name,
            features=theirs.features,
            headers=theirs.headers,
            max_message_bytes=theirs.max_message_bytes,
            max_delay=theirs.max_delay,
            retry_delays=theirs.retry_delays,
        )
        if self.browser and self._like.browser:
            self.browser.states = self._like.browser.states
        else:
            self.browser = None
        if Feature.STORAGE not in theirs.features:
            self.storage = None

    def check(self, message: Outgoing) -> None:
        check = self._like.check if self._like else super().check
        check(message)

    def open(self, queue: str) -> Consumer:
        self.check(Outgoing(queue, b"{}", Summary()))
        return super().open(queue)

    def dead_letter_queue(self, queue: str, suffix: str | None = None) -> str:
        name = self._like.dead_letter_queue if self._like else super().dead_letter_queue
        return name(queue, suffix)

    def subscriber_queue(self, queue: str, subscriber: str) -> str:
        name = self._like.subscriber_queue if self._like else super().subscriber_queue
        return name(queue, subscriber)

    def end_next_delay(self, queues: Sequence[str]) -> bool:
        return self._engine_storage.end_next_delay(queues)


def _unconnected(scheme: str, options: dict[str, str]) -> Transport:
    scheme = scheme.lower().replace(" ", "+")  # A query string reads the + of a scheme as a space.
    if not scheme or "/" in scheme:
        raise ConfigurationError("like takes a URL's scheme alone, as in memory://?like=redis")
    address = _ADDRESSES.get(scheme.rpartition("+")[2], "localhost")
    try:
        return transport_for(f"{scheme}://{address}?{urlencode(options)}")
    except ConfigurationError as error:
        raise ConfigurationError(f"memory://?like={scheme} is wrong: {error}") from error.__cause__
