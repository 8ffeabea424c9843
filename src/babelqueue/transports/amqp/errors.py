"""What went wrong with RabbitMQ, in its own words rather than pika's."""

from collections.abc import Iterator
from contextlib import contextmanager

from pika.adapters.utils.connection_workflow import (
    AMQPConnectionWorkflowFailed,
    AMQPConnectorPhaseErrorBase,
)
from pika.exceptions import AMQPConnectionError, ChannelClosed, ConnectionClosed

from babelqueue.core.validation import check_queue_name
from babelqueue.exceptions import TransportError


class BrokerError(TransportError):
    """`code` is the AMQP reply code, if the broker gave one."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class DisconnectedError(BrokerError):
    """The connection ended. A new one may work at once."""


class UnroutableError(BrokerError):
    """The queue was deleted after we had declared it."""


@contextmanager
def working_on(doing: str, queue: str) -> Iterator[None]:
    check_queue_name(queue)
    try:
        yield
    except BrokerError as error:
        raise TransportError(f"could not {doing} {queue!r}: {error}") from None


def explain(error: BaseException) -> BrokerError:
    if isinstance(error, ChannelClosed):
        return BrokerError(error.reply_text, error.reply_code)
    if isinstance(error, ConnectionClosed):
        return DisconnectedError(error.reply_text, error.reply_code)
    return DisconnectedError(
        f"{_first_cause(error)}; "
        "check that RabbitMQ is up, and the URL's address, credentials and TLS options"
    )


def _first_cause(error: BaseException) -> str:
    """pika wraps it once for each layer of a connection."""
    match error:
        case AMQPConnectionError(args=[BaseException() as inner]):
            return _first_cause(inner)
        case AMQPConnectionWorkflowFailed(exceptions=[*_, inner]):
            return _first_cause(inner)
        case AMQPConnectorPhaseErrorBase(exception=inner):
            return _first_cause(inner)
    return str(error) or type(error).__name__
