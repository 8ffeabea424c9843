"""Passes a long run of sound records in half the time that `values.inspect` takes.

It sorts all the values at one depth by type, and checks each type with one call. It refuses
nothing: whatever it doubts is left to `values.inspect`, which names the fault.
"""

from collections.abc import Iterable
from datetime import date, datetime
from decimal import Decimal
from itertools import chain
from math import hypot
from types import NoneType
from typing import Any
from uuid import UUID

from babelqueue.envelope.rules import MAX_DEPTH

HARMLESS: frozenset[type] = frozenset({bool, NoneType, date, datetime, UUID})
_WITHIN_A_DOUBLE = 1e308


def room_after(values: Iterable[Any], room: int, depth: int) -> int | None:
    """What `inspect` would leave of `room` after the `values` of a container at `depth`.

    None if it might refuse one of them.
    """
    sized: list[str | bytes] = []
    numbers: list[float] = []
    decimals: list[Decimal] = []
    harmless: list[object] = []
    by_type: dict[type, list[Any]] = dict.fromkeys(HARMLESS, harmless)
    by_type |= {str: sized, bytes: sized, int: numbers, float: numbers, Decimal: decimals}
    containers: Iterable[Iterable[Any]] = [values]
    try:
        for _ in range(depth, MAX_DEPTH + 1):
            objects = by_type[dict] = []
            arrays = by_type[list] = by_type[tuple] = []
            for container in containers:
                for value in container:
                    by_type[type(value)].append(value)
            if not (objects or arrays):
                break
            members = sum(map(len, objects))
            # Counted before they are read, since shared containers can multiply at each depth.
            room -= 2 * (members + sum(map(len, arrays)))
            if room < 0:
                return None
            room -= _length_of_names(objects, members)
            containers = chain(map(dict.values, objects), filter(None, arrays))
        else:
            return None
        # One NaN, infinity or huge integer is enough to fail this comparison, or to overflow.
        if not (hypot(*numbers) < _WITHIN_A_DOUBLE and all(map(Decimal.is_finite, decimals))):
            return None
    except (KeyError, TypeError, OverflowError):  # Another type, another kind of name, or overflow.
        return None
    room -= sum(map(len, sized))
    return room if room >= 0 else None


def _length_of_names(objects: list[dict[str, Any]], members: int) -> int:
    """Raises `TypeError` if a name is not text."""
    names: set[str] = set().union(*objects)
    length = len("".join(names))
    if len(names) * len(objects) == members:  # Each object has every name.
        return length * len(objects)
    return sum(map(len, chain.from_iterable(objects)))
