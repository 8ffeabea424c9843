"""PostgreSQL's side of the transport seam."""

from collections.abc import Sequence

from babelqueue.backends import Backend
from babelqueue.backends.postgres.database import Database
from babelqueue.backends.postgres.options import Options
from babelqueue.core.messages import Duplicates, Outgoing
from babelqueue.exceptions import ConfigurationError
from babelqueue.transports.consumer import Consumer
from babelqueue.transports.postgres.admin import PostgresAdmin
from babelqueue.transports.postgres.browser import PostgresBrowser
from babelqueue.transports.postgres.consumer import PostgresConsumer
from babelqueue.transports.postgres.direct import PostgresDirectInsert
from babelqueue.transports.postgres.inserting import Inserter
from babelqueue.transports.postgres.storage import PostgresStorage
from babelqueue.transports.postgres.watcher import Watcher
from babelqueue.transports.sql.transport import SqlTransport

MAX_QUEUE_NAME = 500
"""Characters. At four bytes each, a name still fits in an index entry."""

_DUPLICATE = """
    SELECT message_id FROM {schema}.messages
    WHERE queue || '' = $1 AND sha256(dedupe_key) = sha256($2) AND dedupe_key IS NOT NULL
        AND died_at IS NULL AND (expires_at <= {now} AND state <> {LEASED}) IS NOT TRUE
"""


class PostgresTransport(SqlTransport):
    """`postgresql://user:password@host/database`, with all of the embedded queue's features."""

    def __init__(self, url: str = "postgresql://") -> None:
        self._database = database = Database(Options(url))
        super().__init__("PostgreSQL", "postgresql", database.options.lease)
        self._inserter = Inserter(database)
        self._watcher = Watcher(database)
        self.backend = Backend("postgres", (database,))
        self.admin = PostgresAdmin(database)
        self.storage = PostgresStorage(database)
        self.browser = PostgresBrowser(database, self.storage)
        self.direct = PostgresDirectInsert(database, self._inserter)

    def check(self, message: Outgoing) -> None:
        super().check(message)
        _check_length(message.queue)

    def open(self, queue: str) -> Consumer:
        _check_length(queue)
        return PostgresConsumer(self._database, self._watcher, self._inserter, queue)

    def disconnect(self) -> None:
        self._database.close()

    def duplicate_of(self, queue: str, dedupe_key: str) -> str | None:
        database = self._database
        rows = database.query(database.schema.sql(_DUPLICATE), queue, dedupe_key.encode())
        return rows[0][0].decode() if rows else None

    def _commit(self, messages: Sequence[Outgoing]) -> Duplicates:
        duplicates = self._inserter.send(messages)
        self._watcher.wake(message.queue for message in messages)
        return duplicates


def _check_length(queue: str) -> None:
    if len(queue) > MAX_QUEUE_NAME:
        raise ConfigurationError(
            f"a queue's name on PostgreSQL has at most {MAX_QUEUE_NAME} characters, "
            f"not {len(queue):,}"
        )
