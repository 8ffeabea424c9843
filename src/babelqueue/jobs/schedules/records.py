"""A schedule's two records in the state store. Times are Unix milliseconds by the store's clock."""

from typing import Any

from msgspec import Struct

from babelqueue.jobs.schedules.declaration import Rules
from babelqueue.state.base import Key
from babelqueue.state.codec import Codec

PARTITION = "schedules"
CURSORS_IN, DEFINITIONS_IN = "schedule", "schedule_definition"

HELD_FOR = 10_000
"""Workers that have a definition renew `seen_at` well within this time."""
FORGOTTEN_AFTER = 35 * 86_400_000
"""Longer than a month, so that a monthly burst run finds its schedules."""
TTL = FORGOTTEN_AFTER / 1000


class Definition(Struct, array_like=True):
    """All that publishing needs, so that an operator can run it without the app's code."""

    name: str
    queue: str
    urn: str
    data: bytes
    """JSON, in which encrypted fields are encrypted."""
    rules: Rules
    options: dict[str, Any]
    """For `publish`."""
    subscribers: list[str]
    digest: str = ""
    """Equal in all workers that declare the schedule alike."""

    def __repr__(self) -> str:
        return f"<Definition of {self.name!r}>"


class Claim(Struct, array_like=True):
    """A tick that a worker has set out to send. Another sends it after `until`."""

    tick: int
    created_at: int
    until: int


class Cursor(Struct, array_like=True):
    """How far a schedule has got. Add new fields at the end, with defaults."""

    digest: str
    """Of the definition that is in force."""
    seen_at: int
    """When a worker with that definition last wrote here."""
    done_until: int
    """No tick up to this time is claimed again, under any definition."""
    next_at: int
    claims: list[Claim] = []
    is_stalled: bool = False
    """A send has failed, so no new tick is claimed until the claimed ones are sent."""
    stored_at: int = 0
    """When the definition was written."""
    last_tick: int = 0
    last_id: str = ""
    last_sent_at: int = 0
    manual_id: str = ""
    """Of the latest run that an operator asked for."""
    manual_at: int = 0


CURSORS = Codec(Cursor)
DEFINITIONS = Codec(Definition)


def cursor_key(definition: Definition) -> Key:
    """Apps that share a store are told apart by their queues. Neither name can hold a newline."""
    return Key(CURSORS_IN, f"{definition.name}\n{definition.queue}", PARTITION)


def definition_key(definition: Definition) -> Key:
    return cursor_key(definition)._replace(collection=DEFINITIONS_IN)
