"""`Transport.browser`: pages through a broker's messages in place, and acts on single ones."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from babelqueue.envelope.summary import summarize
from babelqueue.envelope.text import bounded
from babelqueue.exceptions import ConfigurationError
from babelqueue.transports.admin import Scan

STATES = ("ready", "delayed", "in_flight", "expired", "finished")
PAGE_SIZE = 1_000

Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Index = Annotated[int, Meta(ge=0, le=2**32)]
Fields = TypeVar("Fields", bound=tuple[object, ...])


class Message(Struct, frozen=True, gc=False):
    """Times are Unix milliseconds. What a broker cannot tell is None."""

    queue: str
    state: str
    body: bytes
    headers: Mapping[str, str]
    ref: str = ""
    """Names this one message, even if it has no id or shares one. It is safe in a URL."""
    priority: int | None = None
    last_error: str | None = None
    holder: str | None = None
    due_at: int | None = None
    expires_at: int | None = None
    leased_until: int | None = None


class Page(Struct, frozen=True):
    messages: list[Message]
    """It may be short, or even empty, before the end."""
    cursor: str | None
    """Where the next page starts; None at the end."""


class QueueNames(Struct, frozen=True):
    names: list[str]
    """Sorted, and with the dead-letter queues."""
    is_complete: bool = True
    """False if there may be others: the broker would not say."""


class Browser(ABC):
    """What a transport with `Feature.BROWSING` offers. Reading never changes a message."""

    states: Sequence[str] = STATES
    """Those that a message can be in on this broker."""

    @abstractmethod
    def queues(self, seconds: float = math.inf) -> QueueNames:
        """The queues that hold a message.

        Where they must be searched for, the first call searches everywhere. A later one brings the
        list up to date for at most `seconds`, and the next goes on from there.
        """

    @abstractmethod
    def page(self, queue: str, state: str, after: str | None, limit: int) -> Page:
        """The next first, and about `BATCH_BYTES` at most. `after` is a cursor, or a `ref`.

        A deep page costs no more than the first.
        """

    @abstractmethod
    def get(self, queue: str, ref: str) -> Message | None:
        """None if the message has gone. It may be None, too, if its state has changed."""

    @abstractmethod
    def delete(self, queue: str, ref: str) -> bool:
        """False if the message has gone. A worker that holds it loses its lease."""

    @abstractmethod
    def end_delay(self, queue: str, ref: str) -> bool:
        """Make a delayed message due now. False if it has gone, or is not delayed."""

    @abstractmethod
    def scan_of(self, queue: str, refs: Sequence[str]) -> Scan:
        """A scan of only these ready messages, which does not read the rest of the queue."""

    def find(self, queue: str, id: str) -> Message | None:
        """The message with that id, in any state. It may have to read the whole queue."""
        for state in self.states:
            for message in self.messages(queue, state):
                if summarize(message.body).id == id:
                    return message
        return None

    def unleased(self, queue: str, limit: int) -> list[Message]:
        """In-flight messages that no lease would bring back, as another SDK reserved them."""
        return []

    def requeue(self, queue: str, ref: str) -> bool:
        """Make ready a message that `unleased` has just listed. False if it has gone."""
        return False

    def messages(self, queue: str, state: str) -> Iterator[Message]:
        """Every page."""
        page = self.page(queue, state, None, PAGE_SIZE)
        yield from page.messages
        while page.cursor:
            page = self.page(queue, state, page.cursor, PAGE_SIZE)
            yield from page.messages


def parse_ref(ref: str, fields: type[Fields]) -> Fields:
    """A ref is fields joined by ~. It may come from a URL, so nothing about it is trusted."""
    try:
        return msgspec.convert(ref.split("~"), fields, strict=False)
    except ValueError:
        raise bad_ref(ref) from None


def bad_ref(ref: str) -> ConfigurationError:
    return ConfigurationError(f"{bounded(ref, 80)!r} is not from this listing; list it again")
