"""Works out a commit in Python, for a store that has read its records under a lock."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from babelqueue.state.base import (
    VERSION_BYTES,
    Delete,
    Group,
    Key,
    Outcome,
    Record,
    Write,
    is_allowed,
    new_version,
    value_after,
)

Id = TypeVar("Id")
RecordMaker = Callable[[bytes], Record]


def record_maker() -> RecordMaker:
    """Gives each value a new version. It asks the system for random bytes only once."""
    versions = itertools.count(int.from_bytes(new_version()) >> 1)
    return lambda value: Record(value, next(versions).to_bytes(VERSION_BYTES))


def decide(
    groups: Sequence[Group],
    ids: Mapping[Key, Id],
    records: dict[Id, Record],
    make_record: RecordMaker,
) -> tuple[list[Outcome], dict[Id, Write]]:
    """The outcomes, and the last write that applies to each row. It updates `records` too."""
    outcomes = []
    applied: dict[Id, Write] = {}
    for group in groups:
        for write in group:
            if not is_allowed(write, records.get(ids[write.key])):
                outcomes.append(Outcome(False, [records.get(ids[each.key]) for each in group]))
                break
        else:
            written: list[Record | None] = []
            for write in group:
                applied[id := ids[write.key]] = write
                found = records.pop(id, None)
                if not isinstance(write, Delete):
                    records[id] = make_record(value_after(write, found))
                written.append(records.get(id))
            outcomes.append(Outcome(True, written))
    return outcomes, applied
