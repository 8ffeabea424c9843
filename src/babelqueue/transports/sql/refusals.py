"""The errors for what a queue will not do."""

from babelqueue.exceptions import DuplicateIdError, MessageNotFoundError, QueueFull


def queue_full(queue: str, limit: int) -> QueueFull:
    return QueueFull(f"{queue!r} has no room: its max_pending is {limit:,}")


def duplicate_id(queue: str, own_id: str | None) -> DuplicateIdError:
    return DuplicateIdError(
        f"{queue!r} already has a message with the id {own_id!r}; "
        "pass on_conflict='ignore' or 'replace' if that is expected"
    )


def not_found(queue: str, id: str) -> MessageNotFoundError:
    return MessageNotFoundError(f"{queue!r} has no message with the id {id!r}")
