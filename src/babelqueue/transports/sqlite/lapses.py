"""How a row's `lapses` column holds its count of lease expiries.

A worker of 0.1.0 that shares the file takes each expiry after the second for a crash, and may
dead-letter for it. So a reservation moves those into the fraction, where they stay below its limit.
"""

from collections.abc import Sequence
from sqlite3 import Connection

from babelqueue.core.messages import Delivery

_MAX_WHOLE = 2
_STEPS = 2**20
"""A power of two, so that the fraction is exact."""


def count_of(stored: float) -> int:
    return int(stored) + int(stored % 1 * _STEPS)


def note_reservation(connection: Connection, reserved: Sequence[Delivery]) -> None:
    """Turn each one's `lapses` from the stored number into the count."""
    for each in [each for each in reserved if each.lapses > _MAX_WHOLE]:
        each.lapses = count_of(each.lapses)
        stored = _MAX_WHOLE + (each.lapses - _MAX_WHOLE) / _STEPS
        connection.execute(
            "UPDATE messages SET lapses = ? WHERE seq = ?", (stored, each.receipt[0])
        )
