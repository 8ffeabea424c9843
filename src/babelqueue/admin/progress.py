"""How a long operation reports its progress."""

from collections.abc import Callable, Sequence

OnProgress = Callable[[int], None]
"""Called with the number of messages dealt with since the last call."""

OnRemoved = Callable[[Sequence[bytes]], None]
"""Called with the bodies of the messages that have just left their queue."""


def ignore_progress(count: int) -> None:
    pass
