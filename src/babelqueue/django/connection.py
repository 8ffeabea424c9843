"""`connection=` in a Django project."""

from collections.abc import Sequence
from typing import Any

from asgiref.sync import sync_to_async
from django.db import connections

from babelqueue.core.messages import NO_DUPLICATES, Duplicates, Outgoing
from babelqueue.django.on_commit import insert_directly, send_on_commit
from babelqueue.django.pending import PendingStore
from babelqueue.outbox.rows import marked_if_tracked
from babelqueue.outbox.writer import ConnectionWriter
from babelqueue.publishing.connections import is_djangos
from babelqueue.publishing.publisher import Destination, Publisher


def writer_on(publisher: Publisher, connection: Any) -> Destination:
    if is_djangos(connection):
        return _DjangoWriter(publisher, connection.alias)
    return ConnectionWriter(publisher, connection)


class _DjangoWriter:
    """Follows this database's transaction alone, whichever others are open."""

    def __init__(self, publisher: Publisher, alias: str) -> None:
        self._publisher = publisher
        self._alias = alias

    def send(self, messages: Sequence[Outgoing]) -> Duplicates:
        publisher, connection = self._publisher, connections[self._alias]
        if connection.in_atomic_block and connection.commit_on_exit:
            return send_on_commit(publisher, messages, connection)
        if connection.get_autocommit():
            return publisher.send_now(messages)
        # Django does not report the commit of a manual transaction, so a worker relays the rows.
        if (duplicates := insert_directly(publisher, messages, connection)) is None:
            PendingStore(self._alias).add(marked_if_tracked(publisher, messages), is_announced=True)
        publisher.announce(messages, duplicates or NO_DUPLICATES, is_committed=False)
        return duplicates or NO_DUPLICATES

    async def send_async(self, messages: Sequence[Outgoing]) -> Duplicates:
        return await sync_to_async(self.send)(messages)
