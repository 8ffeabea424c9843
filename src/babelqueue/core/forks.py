"""A forked child must neither use nor close the connections and locks that it inherits."""

import os
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, cast

_resets: weakref.WeakKeyDictionary[Any, list[Callable[[Any], None]]] = weakref.WeakKeyDictionary()
_inherited: list[object] = []


def reset_after_fork(method: Callable[[], None]) -> None:
    """Call a bound method in every forked child, for as long as its object lives."""
    bound = cast(MethodType, method)
    _resets.setdefault(bound.__self__, []).append(bound.__func__)


def keep_after_fork(owner: object) -> None:
    """No forked child frees what `owner` refers to, for an object that no child will use."""
    _resets.setdefault(owner, [])


def _reset_all() -> None:
    for owner, resets in list(_resets.items()):
        # Dropping the last reference would run destructors, which close the parent's connections.
        _inherited.append(dict(vars(owner)))
        for reset in resets:
            reset(owner)
    if _inherited:
        import ctypes

        # The interpreter frees a module's variables as it exits, and a Kafka client's destructor
        # would then wait for threads that only the parent has. This reference is never dropped.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_inherited))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
