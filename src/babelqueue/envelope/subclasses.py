"""Turns a subclass of a scalar type into that type, which is all that msgspec writes."""

from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

# Each uses its base's own methods, since a subclass may override them. None looks its base up
# by name, because tools that freeze the clock replace those names with subclasses.
_COPIERS: dict[type, Callable[[Any, Any], object]] = {
    str: lambda base, value: base.__str__(value),
    int: lambda base, value: base.__int__(value),
    float: lambda base, value: base.__float__(value),
    bytes: lambda base, value: base(memoryview(value)),
    bytearray: lambda base, value: base(memoryview(value)),
    Decimal: lambda base, value: base(value),
    datetime: lambda base, value: base.combine(base.date(value), base.timetz(value)),
    date: lambda base, value: base.fromordinal(base.toordinal(value)),
    time: lambda base, value: base.fromisoformat(base.isoformat(value)),
    timedelta: lambda base, value: base.__pos__(value),
}


def as_base(value: object) -> object:
    """Raises `TypeError` for any other value, as msgspec's `enc_hook` should."""
    base = next((base for base in type(value).__mro__ if base in _COPIERS), None)
    # pandas' NaT is a datetime that equals nothing, and would be written as the year 1.
    if base is None or (isinstance(value, date) and not value == value):
        raise TypeError(f"JSON cannot hold a {type(value).__name__}")
    return _COPIERS[base](base, value)
