"""The embedded queue's side of the transport seam."""

from collections.abc import Sequence

from babelqueue.backends import Backend
from babelqueue.backends.sqlite.committing import Committer
from babelqueue.backends.sqlite.options import Options
from babelqueue.core.messages import Duplicates, Outgoing
from babelqueue.transports.consumer import Consumer
from babelqueue.transports.sql.transport import SqlTransport
from babelqueue.transports.sqlite.admin import SqliteAdmin
from babelqueue.transports.sqlite.browser import SqliteBrowser
from babelqueue.transports.sqlite.consumer import SqliteConsumer
from babelqueue.transports.sqlite.direct import SqliteDirectInsert
from babelqueue.transports.sqlite.idle import IdleConsumers
from babelqueue.transports.sqlite.inserting import duplicate_of, insert
from babelqueue.transports.sqlite.storage import SqliteStorage


class SqliteTransport(SqlTransport):
    """`sqlite:///relative.db` or `sqlite:////absolute.db`, for the processes of one machine."""

    def __init__(self, url: str = "sqlite://") -> None:
        self._options = Options(url)
        super().__init__("the embedded queue", "sqlite", self._options.lease)
        self._database = self._options.database()
        self._committer = Committer(self._database, insert)
        self.backend = Backend("sqlite", (self._database,))
        self._idle = IdleConsumers(self._database)
        self.admin = SqliteAdmin(self._database)
        self.storage = SqliteStorage(self._database)
        self.browser = SqliteBrowser(self._database, self.storage)
        self.direct = SqliteDirectInsert(self._database) if self._database.path else None

    def open(self, queue: str) -> Consumer:
        options = self._options
        return SqliteConsumer(
            self._database, self._idle, queue, options.lease, options.keep_finished
        )

    def disconnect(self) -> None:
        self._database.close()

    def duplicate_of(self, queue: str, dedupe_key: str) -> str | None:
        return self._database.run(lambda connection: duplicate_of(connection, queue, dedupe_key))

    def _commit(self, messages: Sequence[Outgoing]) -> Duplicates:
        return self._committer.commit(messages)
