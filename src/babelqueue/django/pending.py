"""The table in which a transaction's publishes wait until the broker has them."""

import time
from collections.abc import Mapping, Sequence

from django import db

from babelqueue.core.messages import Outgoing
from babelqueue.django.outbox.store import DjangoOutboxStore
from babelqueue.outbox.rows import key_digest, options_of

LEASE = 5.0
"""Seconds until a worker relays the rows of a process that died at its commit."""
COMMITTER = "commit"
"""The holder of every new row. One name serves all processes, as each knows only its own ids."""


class PendingStore(DjangoOutboxStore):
    """A new row is leased to the process that commits it, so that no relay takes it."""

    app = "babelqueue.django"
    table = "babelqueue_pending"
    _model = "babelqueue.PendingMessage"
    _is_current = True

    def __init__(self, using: str | None = None) -> None:
        super().__init__(using, lease=LEASE)

    def add(self, messages: Sequence[Outgoing], *, is_announced: bool = False) -> list[str]:
        """Save in the open transaction, and return the rows' ids."""
        now, table = time.time(), self._all_rows()
        rows = [
            table.model(
                queue=message.queue,
                body=message.body.decode(),
                options=options_of(message, now, is_announced=is_announced),
                key_digest=key_digest(message),
                holder=COMMITTER,
                due_at=now + self.lease,
            )
            for message in messages
        ]
        with self._naming_a_missing_table():
            if db.connections[table.db].features.can_return_rows_from_bulk_insert:
                table.bulk_create(rows)
            else:
                for row in rows:
                    row.save(using=table.db)
        return [str(row.pk) for row in rows]

    def behind_their_key(self, messages: Mapping[str, Outgoing]) -> list[str]:
        """Of these new rows, the ones that would overtake a row which is left to the relay."""
        keys = {id: key for id, message in messages.items() if (key := key_digest(message))}
        if not keys:
            return []
        with self._table() as rows:
            older = rows.filter(key_digest__in=set(keys.values()), id__lt=max(map(int, keys)))
            left = older.exclude(holder=COMMITTER, attempts=0, due_at__gt=time.time())
            blocked = set(left.values_list("key_digest", flat=True).distinct())
        return [id for id, key in keys.items() if key in blocked]

    def reclaim(self, ids: Sequence[str]) -> set[str]:
        """Renew the commit's lease, and return the rows that no relay has taken meanwhile."""
        self.renew(COMMITTER, ids)
        with self._table() as rows:
            held = rows.filter(id__in=ids, holder=COMMITTER)
            return set(map(str, held.values_list("id", flat=True)))

    def has_rows_from(self, moment: float) -> bool:
        """Whether a row is left that is due within one lease of that time."""
        with self._table() as rows:
            return bool(rows.filter(due_at__lte=moment + self.lease).exists())
