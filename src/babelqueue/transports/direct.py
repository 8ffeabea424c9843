"""The seam for inserting messages on a caller's own database connection.

The work is a generator, so that it is written once for plain and async drivers. It yields a
`Statement`, or a function of no arguments that may block. The rows, the function's result or the
error come back at the `yield`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from babelqueue.core.messages import Duplicates, Outgoing
from babelqueue.exceptions import ConfigurationError

T = TypeVar("T")

Dialect = Literal["postgresql", "sqlite"]
Rows = Sequence[Sequence[Any]]


class Statement(NamedTuple):
    sql: str
    """With `$1`, `$2` and so on for PostgreSQL's parameters, and any of its own for SQLite's."""
    values: Sequence[Any] | Mapping[str, Any] = ()
    returns_rows: bool = True


Execute = Callable[[Statement], Rows]


class Procedure(NamedTuple):
    """Work that runs its own statements. Only for SQLite, whose drivers can all be called so."""

    run: Callable[[Execute], Any]


Work = Generator[Statement | Procedure | Callable[[], Any], Any, T]


class ReadOnlyError(ConfigurationError):
    """The caller's transaction cannot write. It is still usable."""

    def __str__(self) -> str:
        return "connection= is read-only, so nothing was published; pass one that can write"


class DirectInsert(ABC):
    """Offered by a transport whose queues are tables that other connections can write to."""

    dialect: Dialect

    @abstractmethod
    def insert(self, messages: Sequence[Outgoing]) -> Work[Duplicates | None]:
        """Insert all or none. None if the connection is to some other database.

        It never ends the caller's transaction, and its own errors leave that usable.
        """


def command(sql: str, *values: object) -> Statement:
    """A statement that returns no rows."""
    return Statement(sql, values, returns_rows=False)
