"""How a long operation reports its progress."""

from collections.abc import Callable

OnProgress = Callable[[int], None]
"""Called with the number of messages dealt with since the last call."""


def ignore_progress(count: int) -> None:
    pass
