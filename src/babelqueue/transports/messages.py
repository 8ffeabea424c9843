"""The values that cross between the worker and a transport."""

from babelqueue.core.messages import (
    Action,
    Delivery,
    Failure,
    Outgoing,
    ReceivedMessage,
    Settlement,
)

__all__ = ["Action", "Delivery", "Failure", "Outgoing", "ReceivedMessage", "Settlement"]
