"""What the contract's tests share: the ways a broker may differ, fixtures and a rig."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import pytest

from babelqueue.core.features import Feature
from babelqueue.core.messages import (
    NO_HEADERS,
    Action,
    Delivery,
    EnqueueOptions,
    Outgoing,
    Settlement,
)
from babelqueue.envelope import writing
from babelqueue.envelope.summary import summarize
from babelqueue.exceptions import LeaseLostError
from babelqueue.transports.base import Transport
from babelqueue.transports.consumer import Consumer

Test = TypeVar("Test", bound=Callable[..., object])

PATIENCE = 30.0
"""Seconds to wait for something that must happen."""
QUIET = 0.2
"""Seconds to wait for something that must not."""
LONG_LEASE = 120
_CLOCK_ROUNDING = 0.01


class Quirks:
    """Override these where a broker cannot do better."""

    ordered = True
    """Messages arrive in the order sent, and released ones come first."""
    shares_a_queue = True
    """A second consumer gets whatever the first does not hold."""
    binary_bodies = True
    """A body may be any bytes, or none. False if it must be text."""
    delay_step = 0.0
    """A delay may end this much early: 1 on a broker that counts whole seconds."""
    retries_by_copy = True
    """False if a retry brings back the original bytes, because the broker counts attempts."""
    counts_lapses = True
    """`Delivery.lapses` is kept."""
    counts_exactly = True
    """`Admin.count` is up to date, wherever it is not None."""


def envelope(number: int = 0, padding: int = 0) -> bytes:
    data = {"number": number, "padding": "x" * padding}
    return writing.serialise(writing.make("urn:test:contract", data, "q", None, None, time.time()))


def bodies(deliveries: Iterable[Delivery]) -> list[bytes]:
    return [delivery.body for delivery in deliveries]


def ids(messages: Iterable[Delivery]) -> list[str]:
    """For comparing across a lease expiry, which some brokers count in the body."""
    return sorted(summarize(message.body).id for message in messages)


class Rig:
    """One queue on one transport, with a consumer."""

    def __init__(self, transport: Transport, queue: str, quirks: Quirks) -> None:
        self.transport = transport
        self.traits = transport.traits
        self.queue = queue
        self.quirks = quirks
        self._others: list[Rig] = []
        self._consumer: Consumer | None = None

    @property
    def consumer(self) -> Consumer:
        if self._consumer is None:
            self._consumer = self.transport.open(self.queue)
        return self._consumer

    def another(self, queue: str | None = None) -> "Rig":
        """A rig with a consumer of its own, closed with this one."""
        other = Rig(self.transport, queue or self.queue, self.quirks)
        self._others.append(other)
        return other

    def dead_letters(self) -> "Rig":
        return self.another(self.transport.dead_letter_queue(self.queue))

    def close(self) -> None:
        """Close the consumers. The next use opens a new one."""
        while self._others:
            self._others.pop().close()
        if self._consumer is not None:
            self._consumer.close()
            self._consumer = None

    def outgoing(
        self,
        body: bytes,
        headers: Mapping[str, str] = NO_HEADERS,
        key: bytes | None = None,
        delay: float = 0.0,
    ) -> Outgoing:
        return Outgoing(self.queue, body, summarize(body), headers, key, delay)

    def message(self, **options: Any) -> Outgoing:
        """A new envelope with these `EnqueueOptions`."""
        made = writing.make("urn:test:contract", {}, self.queue, None, None, time.time())
        if own_id := options.get("own_id"):
            made["meta"]["id"] = own_id
        message = self.outgoing(writing.serialise(made))
        message.options = EnqueueOptions(**options) if options else None
        return message

    def enqueue(self, **options: Any) -> Outgoing:
        """Send a new message, which must not be a duplicate."""
        message = self.message(**options)
        assert not self.transport.send([message])
        return message

    def send(self, *sent: bytes) -> None:
        self.transport.send([self.outgoing(body) for body in sent])

    def fill(self, count: int, padding: int = 0) -> list[bytes]:
        sent = [envelope(number, padding) for number in range(count)]
        self.send(*sent)
        return sent

    def take(self, count: int) -> list[Delivery]:
        """Reserve exactly `count`, in as many calls as that needs."""
        taken: list[Delivery] = []
        deadline = time.monotonic() + PATIENCE
        while len(taken) < count:
            assert time.monotonic() < deadline, f"{len(taken)} of {count} messages arrived"
            taken += self.consumer.reserve(count - len(taken), QUIET)
        assert len(taken) == count, "reserve gave more than its limit"
        return taken

    def take_one(self) -> Delivery:
        return self.take(1)[0]

    def hold(self, count: int) -> list[Delivery]:
        self.fill(count)
        return self.take(count)

    def settle(self, *batch: Settlement) -> None:
        assert self.consumer.settle(batch) == []

    def ack(self, *held: Delivery) -> None:
        self.settle(*(Settlement(Action.ACK, delivery) for delivery in held))

    def settlement(self, action: Action, delivery: Delivery) -> Settlement:
        """A settlement of this kind, with a new envelope as its copy if it needs one."""
        target = {Action.RETRY: self, Action.DEAD_LETTER: self.dead_letters()}.get(action)
        return Settlement(action, delivery, target.outgoing(envelope()) if target else None)

    def assert_stale(self, settlement: Settlement) -> None:
        (failure,) = self.consumer.settle([settlement])
        assert failure.settlement.delivery is settlement.delivery
        assert isinstance(failure.error, LeaseLostError)

    def assert_same(self, received: Sequence[bytes], sent: Sequence[bytes]) -> None:
        arrange = list if self.quirks.ordered else sorted
        assert arrange(received) == arrange(sent)

    def assert_counts(self, ready: int = 0, delayed: int = 0, in_flight: int = 0) -> None:
        if self.quirks.counts_exactly:
            counts = self.transport.admin.count(self.queue)
            assert counts.ready in (ready, None)
            assert counts.delayed in (delayed, None)
            assert counts.in_flight in (in_flight, None)

    def assert_empty(self) -> None:
        assert self.consumer.reserve(10, QUIET) == []
        self.assert_counts()

    def assert_holds_only(self, *messages: Outgoing) -> None:
        self.assert_same(bodies(self.take(len(messages))), [each.body for each in messages])
        assert self.consumer.reserve(10, 0) == []

    def assert_waited(self, since: float, delay: float, until: float | None = None) -> None:
        waited = (until or time.monotonic()) - since
        assert waited >= delay - self.quirks.delay_step - _CLOCK_ROUNDING

    def require_delay(self, delay: float) -> None:
        require(self.traits.max_delay >= delay, "delays")


def require(supported: bool, feature: str) -> None:
    if not supported:
        pytest.skip(f"this transport has no {feature}")


def needs(*features: Feature) -> Callable[[Test], Test]:
    """Run a test only on transports that claim all of these."""

    def mark(test: Test) -> Test:
        vars(test)["features"] = features
        return test

    return mark


def require_features(request: pytest.FixtureRequest, transport: Transport) -> None:
    for feature in getattr(request.function, "features", ()):
        require(feature in transport.traits.features, feature)


class Fixtures(Quirks):
    @pytest.fixture
    def lease(self) -> int:
        return LONG_LEASE

    @pytest.fixture
    def queue(self) -> str:
        return f"contract-{uuid.uuid4().hex}"

    @pytest.fixture
    def quirks(self) -> Quirks:
        return self

    @pytest.fixture
    def rig(
        self, request: pytest.FixtureRequest, transport: Transport, queue: str, quirks: Quirks
    ) -> Iterator[Rig]:
        with transport:
            require_features(request, transport)
            rig = Rig(transport, queue, quirks)
            yield rig
            rig.close()

    @pytest.fixture
    def delay(self, quirks: Quirks) -> float:
        """The shortest delay that can be told from none."""
        return 2 * quirks.delay_step or 0.5
