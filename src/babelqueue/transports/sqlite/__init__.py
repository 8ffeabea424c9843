"""The embedded queue: `sqlite://` on a file, and `memory://` on the same engine."""

from babelqueue.transports.sqlite.memory import InMemoryTransport
from babelqueue.transports.sqlite.transport import SqliteTransport

__all__ = ["InMemoryTransport", "SqliteTransport"]
