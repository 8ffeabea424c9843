"""Every error that the library raises, and those that handlers raise to steer a message."""

from collections.abc import Sequence
from datetime import timedelta


class BabelQueueError(Exception):
    """The base of all our errors."""

    published: Sequence[str] = ()
    """From `publish_many`: the ids of the leading items, which the broker had confirmed."""


class ConfigurationError(BabelQueueError, ValueError):
    """An option, URL or argument is wrong. Trying again will not help."""


class UnsupportedError(ConfigurationError):
    """This transport cannot honour the option."""


class InvalidPayloadError(BabelQueueError, ValueError):
    """The payload cannot travel in an envelope, or breaks the schema of its URN.

    For a broken schema or type, `violation` is the field's path and what is wrong there.
    """

    def __init__(self, message: str, *, urn: str = "", violation: str = "") -> None:
        super().__init__(message)
        self.urn = urn
        self.violation = violation


class MessageTooLargeError(InvalidPayloadError):
    """The message passes the transport's size limit."""


class EnvelopeKeyError(BabelQueueError):
    """An envelope member is reserved or forbidden. `pointer` is its JSON pointer."""

    def __init__(self, message: str, pointer: str = "") -> None:
        super().__init__(message)
        self.pointer = pointer


class DecryptError(BabelQueueError):
    """An encrypted field cannot be read: the key is wrong, or the field was altered."""


class WithheldError(BabelQueueError):
    """Stands in for the error of a handler that held decrypted fields, which it might quote."""


class UnknownUrnError(BabelQueueError):
    """No handler is registered for a message's URN."""


class HandlerTimeoutError(BabelQueueError, TimeoutError):
    """A handler ran past its `timeout`. A worker that could not stop it raises this too."""


class TransportError(BabelQueueError):
    """The broker or the storage failed. A later attempt may succeed."""


class PublishError(TransportError):
    """Some messages were not confirmed. They may or may not have arrived.

    `unconfirmed` holds their positions in the batch.
    """

    def __init__(self, message: str, unconfirmed: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.unconfirmed = list(unconfirmed)


class BusyError(TransportError):
    """Another writer held a lock, or every connection, for too long. Nothing was written."""


class ConsumerLostError(TransportError):
    """A consumer's connection is gone and its receipts with it. The broker will redeliver."""


class LeaseLostError(BabelQueueError):
    """The delivery is no longer ours: it was settled already, or its lease expired."""


class QueueFull(BabelQueueError):
    """The queue is at its `max_pending`, and stayed so until the timeout. Nothing was written."""


class DuplicateIdError(BabelQueueError):
    """The queue already has a message with the caller's own id. Nothing was written."""


class MessageNotFoundError(BabelQueueError, LookupError):
    """The queue has no message with that id."""


class ScheduleNotFoundError(BabelQueueError, LookupError):
    """No worker has stored a schedule of this name."""


class JobFailed(BabelQueueError):
    """From `result()`: the job has used its attempts, or was rejected."""


class ResultUnavailable(JobFailed):
    """From `result()`: the job succeeded, but what it returned could not be stored or read."""


class JobCancelled(BabelQueueError):
    """From `result()`: the job was cancelled. A handler that sees `is_cancelled` may raise it."""


class Snooze(Exception):
    """Raise in a handler to run again after `delay`, without using an attempt."""

    def __init__(self, delay: float | timedelta, reason: str = "the handler snoozed") -> None:
        super().__init__(reason)
        self.delay = seconds("the delay of Snooze", delay)


class Retry(Exception):
    """Raise in a handler to use one attempt and run again after `after`, or the usual backoff."""

    def __init__(self, reason: str = "", *, after: float | timedelta | None = None) -> None:
        super().__init__(reason or "the handler asked for a retry")
        self.after = None if after is None else seconds("after", after)


class Reject(Exception):
    """Raise in a handler to dead-letter its message now, whatever attempts are left."""


class PayloadMismatchError(InvalidPayloadError, Reject):
    """A received payload does not fit its schema or its handler's type. No retry can mend that."""


def unconfirmed(error: BaseException, count: int) -> Sequence[int]:
    """After a send of `count` messages has failed, the positions that may not have arrived."""
    return (isinstance(error, PublishError) and error.unconfirmed) or range(count)


def too_large(problem: str) -> MessageTooLargeError:
    return MessageTooLargeError(f"{problem}; store the content elsewhere and send a reference")


def missing_extra(what: str, package: str | None, extra: str) -> ConfigurationError:
    return ConfigurationError(
        f"{what} needs the package {package!r}; install babelqueue again with the extra [{extra}]: "
        f"pip install git+URL 'babelqueue[{extra}]' with its repository's URL, "
        f"or pip install '.[{extra}]' in its clone"
    )


_LONGEST_WAIT = timedelta(days=36_500).total_seconds()


def seconds(name: str, value: float | timedelta) -> float:
    """`value` in seconds, or a `ConfigurationError` that names the argument."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if not isinstance(value, int | float) or not 0 <= value <= _LONGEST_WAIT:
        raise ConfigurationError(
            f"{name} must be seconds or a timedelta, from 0 to 100 years, not {value!r}"
        )
    return value
