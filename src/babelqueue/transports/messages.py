"""The values that cross between the worker and a transport."""

from babelqueue.core.messages import (
    NO_HEADERS,
    REASON_HEADER,
    Action,
    Delivery,
    Duplicates,
    EnqueueOptions,
    Failure,
    Outgoing,
    ReceivedMessage,
    Settlement,
)

__all__ = [
    "NO_HEADERS",
    "REASON_HEADER",
    "Action",
    "Delivery",
    "Duplicates",
    "EnqueueOptions",
    "Failure",
    "Outgoing",
    "ReceivedMessage",
    "Settlement",
]
