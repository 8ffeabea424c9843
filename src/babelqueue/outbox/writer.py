"""`connection=`: writes messages in the caller's transaction, to the queue or else the outbox."""

from collections.abc import Sequence
from functools import partial

from babelqueue.core.messages import NO_DUPLICATES, Duplicates, Outgoing
from babelqueue.core.threads import in_thread, short_calls
from babelqueue.outbox.rows import marked_if_tracked
from babelqueue.outbox.table import save
from babelqueue.publishing.connections import Connection
from babelqueue.publishing.publisher import Publisher
from babelqueue.transports.direct import Dialect, Work


class ConnectionWriter:
    """Middleware hears of a message once it is written, since no driver reports a commit."""

    def __init__(self, publisher: Publisher, connection: object) -> None:
        self._connection = Connection(connection)
        self._publisher = publisher

    def send(self, messages: Sequence[Outgoing]) -> Duplicates:
        try:
            duplicates = self._connection.run(partial(self._write, messages))
        except BaseException as error:
            self._publisher.announce(messages, NO_DUPLICATES, error)
            raise
        self._publisher.announce(messages, duplicates, is_committed=False)
        return duplicates

    async def send_async(self, messages: Sequence[Outgoing]) -> Duplicates:
        publisher = self._publisher
        try:
            duplicates = await self._connection.run_async(partial(self._write, messages))
        except BaseException as error:
            publisher.announce(messages, NO_DUPLICATES, error)
            raise
        announce = partial(publisher.announce, messages, duplicates, is_committed=False)
        if any(each.may_block for each in publisher.middlewares.members):
            await in_thread(short_calls, announce)
        else:
            announce()
        return duplicates

    def _write(self, messages: Sequence[Outgoing], dialect: Dialect) -> Work[Duplicates]:
        if (duplicates := (yield from insert(self._publisher, messages, dialect))) is not None:
            return duplicates
        yield from save(marked_if_tracked(self._publisher, messages), dialect)
        return NO_DUPLICATES


def insert(
    publisher: Publisher, messages: Sequence[Outgoing], dialect: Dialect
) -> Work[Duplicates | None]:
    """Into their queues, with the status of tracked jobs. None if that is another database."""
    direct = publisher.transport.direct
    if not direct or direct.dialect != dialect:
        return None
    duplicates = yield from direct.insert(messages)
    if duplicates is not None and publisher.tracking:
        new = [each for at, each in enumerate(messages) if at not in duplicates]
        yield from publisher.tracking.inserted(new)
    return duplicates
