"""What a worker knows about one delivery of a job that uses the state store."""

import itertools
import os
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from babelqueue.core.context import Call
from babelqueue.core.limits import Limit
from babelqueue.core.routes import Route
from babelqueue.state.base import Key, Record

State = Literal["queued", "running", "retrying", "succeeded", "failed", "cancelled", "unknown"]
ENDED: tuple[State, ...] = ("succeeded", "failed", "cancelled")

READ_VALID_FOR = 0.25
"""A job may start this long after its records were read, so that one read serves a whole batch."""
NO_KEY = Key("", "")


class Member(Struct, frozen=True, gc=False):
    """A message's place in a batch."""

    batch: str
    part: str
    index: int


class Run(Struct, eq=False, gc=False):
    """It must not refer to its delivery, which refers to it, since neither is garbage-collected."""

    route: Route | None
    queue: str
    urn: str
    id: str
    created_at: int
    attempt: int
    lapses: int
    holder: int
    """Unique. In a job's record, it says which run may write there."""

    call: Call | None = None
    """Set only while the call is in the middleware, since it refers to the delivery."""

    # Tracking
    is_tracked: bool = False
    key: Key = NO_KEY
    record: Record | None = None
    checksum: int = 0
    holder_seen: int = 0
    """The record's holder when it was read."""
    must_claim: bool = True
    """Whether the record must say "running" before the handler starts."""
    is_claimed: bool = False
    progress: tuple[float, float | None, str] | None = None
    progress_written: object = None
    written_at: float = 0.0
    result: bytes | None = None
    error: str = ""

    # Debouncing and batches
    superseded_key: Key | None = None
    superseded_read_at: float = 0.0
    member: Member | None = None
    new_members: Any = None
    """The `MemberSender` for what its handler adds to its batch."""
    hand_over_at: float = 0.0
    """When to renew its handover, by the monotonic clock; 0 if it has none."""

    # Limits
    limits: Sequence[tuple[Limit, Key]] | None = ()
    """None until the limits' key functions have been called."""
    buckets: Sequence[int] = ()
    """For each limit, where its start was counted."""
    may_park: bool = False
    was_parked: bool = False

    # Admission
    fresh_until: float = 0.0
    """Until when what was read for it holds, by the monotonic clock."""
    skip: tuple[State, str] | None = None
    """If it is not to run: the state that it ends in, and why."""
    due_at: float = 0.0
    """If it must go back to the broker: when it should return."""

    # Running
    started_at: float = 0.0
    is_cancelled: bool = False
    interrupt: Callable[[], object] | None = None
    is_interrupted: bool = False

    # Ending
    state: State | None = None
    """What is to be recorded, once its fate is known."""
    is_recorded: bool = False

    def __repr__(self) -> str:
        return f"<Run of {self.id!r}>"

    def cancel(self) -> None:
        was_cancelled, self.is_cancelled = self.is_cancelled, True
        if not was_cancelled and (interrupt := self.interrupt):
            interrupt()


def _new_holders() -> Iterator[int]:
    return itertools.count(random.SystemRandom().getrandbits(62))


_holders = [_new_holders()]


def new_holder() -> int:
    return next(_holders[0])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _holders.__setitem__(0, _new_holders()))
