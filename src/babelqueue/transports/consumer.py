"""The side of a transport that reads one queue."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from babelqueue.core.messages import Delivery, Duplicates, Failure, Outgoing, Settlement
from babelqueue.exceptions import UnsupportedError


class CrashCounter(ABC):
    """Keeps one number for a message, where every worker can read it after this one has died.

    The worker uses it only for the rare message that it runs in isolation. Both methods may raise
    `TransportError`.
    """

    @abstractmethod
    def read(self, delivery: Delivery) -> int:
        """0 if nothing has been written."""

    @abstractmethod
    def write(self, delivery: Delivery, count: int) -> None:
        """Return once the count is safe. Writing 0 frees whatever held it."""


class Consumer(ABC):
    """Reads one queue, for one thread at a time.

    A `TransportError` from any method means "call again later", and receipts stay good.
    A `ConsumerLostError` means that they are void: close this consumer and open another.
    """

    has_lasting_receipts = False
    """Whether a lease outlives its consumer, so that another process can settle it."""
    crash_counter: CrashCounter | None = None
    """If the broker has no room for one, the worker keeps the count in a state store."""
    is_stopping: Callable[[], bool] = staticmethod(lambda: False)
    """Set by the worker. A `reserve` that must outlast `wait` gives up once this is true."""

    @abstractmethod
    def reserve(self, limit: int, wait: float) -> list[Delivery]:
        """Lease up to `limit` messages. Return as soon as there is one, or after `wait` seconds.

        The worker cannot settle while it waits here, so `wait` must be kept to the millisecond.
        """

    @abstractmethod
    def renew(self, held: Sequence[Delivery]) -> list[Delivery]:
        """Extend the leases, and return the deliveries that are no longer ours."""

    @abstractmethod
    def settle(self, batch: Sequence[Settlement]) -> list[Failure]:
        """Apply each settlement. A stale receipt changes nothing and fails as `LeaseLostError`."""

    def ack_and_send(self, delivery: Delivery, messages: Sequence[Outgoing]) -> Duplicates:
        """Commit both, or raise and do neither. For `Feature.PUBLISH_WITH_ACK`."""
        raise UnsupportedError("this transport cannot commit new messages with an ack")

    def has_backlog(self) -> bool:
        """After an empty `reserve`: whether the broker has messages that are yet to arrive here.

        For a consumer that receives in the background. Only a worker with ordered queues asks.
        """
        return False

    def is_connected(self) -> bool:
        """For leases that end with their connection: ask the broker. Any thread may call it."""
        return True

    def wants_unstarted_back(self) -> bool:
        """True once for each time that the worker should release all that it has not started."""
        return False

    def flush(self) -> None:  # noqa: B027
        """For a consumer that tells its broker of settlements later: do so now, or raise."""

    @abstractmethod
    def close(self) -> None:
        """Never raises. Unsettled deliveries come back, at the latest when their leases expire."""

    def write_receipt(self, delivery: Delivery) -> str:
        """One short word, for `read_receipt` on any consumer of the same queue."""
        raise UnsupportedError("this transport's receipts end with their connection")

    def read_receipt(self, text: str) -> Delivery:
        """The delivery, to settle. Raises `LeaseLostError`, or `ValueError` if it is no receipt."""
        raise UnsupportedError("this transport's receipts end with their connection")
