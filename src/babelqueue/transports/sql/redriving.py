"""What a dead letter takes back to its queue."""

from msgspec.structs import replace

from babelqueue.core.messages import EnqueueOptions, Outgoing


def with_options(
    copy: Outgoing, priority: int, own_id: str | None, dedupe_key: str | None
) -> Outgoing:
    if not (priority or own_id or dedupe_key):
        return copy
    options = EnqueueOptions(
        priority=priority, own_id=own_id, dedupe_key=dedupe_key, on_conflict="ignore"
    )
    return replace(copy, options=options)
