"""Attribute names from the messaging conventions, and ours."""

from collections.abc import Mapping
from typing import Any

from babelqueue.envelope.text import bounded

SYSTEM = "messaging.system"
QUEUE = "messaging.destination.name"
MESSAGE_ID = "messaging.message.id"
TRACE_ID = "messaging.message.conversation_id"
URN = "messaging.babelqueue.urn"
ATTEMPTS = "messaging.babelqueue.attempts"
ERROR_TYPE = "error.type"

Attributes = dict[str, str | int]


def operation(system: str, name: str, queue: str) -> Attributes:
    return {
        SYSTEM: system,
        "messaging.operation.name": name,
        "messaging.operation.type": name,
        QUEUE: queue,
    }


def of_delivery(meta: Mapping[str, Any], trace_id: str | None, attempts: int | None) -> Attributes:
    return {MESSAGE_ID: text(meta.get("id")), TRACE_ID: text(trace_id), ATTEMPTS: attempts or 0}


def text(value: object) -> str:
    """Another producer's text, made short and safe to export."""
    return bounded(value, 300) if isinstance(value, str) else ""
