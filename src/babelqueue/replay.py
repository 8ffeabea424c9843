"""Lets a handler skip its external effects for a message that was redriven with `bypass`."""

from collections.abc import Callable
from typing import TypeVar

from babelqueue.core.context import headers_from_context

T = TypeVar("T")

HEADER_REPLAY_BYPASS = "bq-replay-bypass"


def is_replay() -> bool:
    """Whether the message being handled is marked as a replay. False outside a handler."""
    return bool(headers_from_context().get(HEADER_REPLAY_BYPASS))


def bypass_external_effects(fn: Callable[[], T]) -> T | None:
    """Call `fn` and return its result, unless this is a replay."""
    return None if is_replay() else fn()
