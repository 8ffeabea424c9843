"""The embedded queue's side of the transport seam."""

from collections.abc import Sequence

from babelqueue.backends import Backend
from babelqueue.backends.sqlite.committing import Committer
from babelqueue.backends.sqlite.options import Options
from babelqueue.core.features import Feature, Traits
from babelqueue.core.messages import Action, Duplicates, Outgoing
from babelqueue.exceptions import BusyError, PublishError, TransportError
from babelqueue.transports.base import Transport
from babelqueue.transports.consumer import Consumer
from babelqueue.transports.sqlite.admin import SqliteAdmin
from babelqueue.transports.sqlite.consumer import SqliteConsumer
from babelqueue.transports.sqlite.direct import SqliteDirectInsert
from babelqueue.transports.sqlite.idle import IdleConsumers
from babelqueue.transports.sqlite.inserting import duplicate_of, insert
from babelqueue.transports.sqlite.storage import SqliteStorage


class SqliteTransport(Transport):
    """`sqlite:///relative.db` or `sqlite:////absolute.db`, for the processes of one machine."""

    def __init__(self, url: str = "sqlite://") -> None:
        super().__init__()
        self._options = Options(url)
        self._database = self._options.database()
        self._committer = Committer(self._database, insert)
        self.backend = Backend("sqlite", (self._database,))
        self._idle = IdleConsumers(self._database)
        self.admin = SqliteAdmin(self._database)
        self.storage = SqliteStorage(self._database)
        self.direct = SqliteDirectInsert(self._database) if self._database.path else None
        self.traits = Traits(
            name="the embedded queue",
            system="sqlite",
            renew_every=self._options.lease / 3,
            features=frozenset(Feature),
            unrecorded_poison=Action.DEAD_LETTER,
        )

    def send(self, messages: Sequence[Outgoing]) -> Duplicates:
        try:
            return self._committer.commit(messages)
        except BusyError:
            raise
        except TransportError as error:
            raise PublishError(str(error), range(len(messages))) from error.__cause__

    def open(self, queue: str) -> Consumer:
        options = self._options
        return SqliteConsumer(
            self._database, self._idle, queue, options.lease, options.keep_finished
        )

    def disconnect(self) -> None:
        self._database.close()

    def duplicate_of(self, queue: str, dedupe_key: str) -> str | None:
        return self._database.run(lambda connection: duplicate_of(connection, queue, dedupe_key))

    def size(self, queue: str) -> int:
        """How many messages are waiting, delayed ones included."""
        counts = self.admin.count(queue)
        return (counts.ready or 0) + (counts.delayed or 0)
