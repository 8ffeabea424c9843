"""The store, for any database that Django supports."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

from django import db
from django.apps import apps
from django.db import transaction
from django.db.models import BooleanField, F
from django.db.models.expressions import RawSQL

from babelqueue.exceptions import ConfigurationError
from babelqueue.outbox.store import (
    DEFAULT_LEASE,
    DEFAULT_TABLE,
    LeasingStore,
    OutboxRecord,
    database_error,
    open_transaction_error,
    records_of,
    row_numbers,
    stored_queue,
)


class MissingTableError(ConfigurationError):
    """`migrate` has not been run on this database."""


class DjangoOutboxStore(LeasingStore):
    """Saves in the open transaction of the database `using`, which by default routers choose."""

    app = "babelqueue.django.outbox"
    table = DEFAULT_TABLE
    _model = "babelqueue_outbox.OutboxMessage"
    _is_current = False
    """Whether the table is known to have the columns `options` and `key_digest`."""

    def __init__(
        self, using: str | None = None, *, lease: float | timedelta = DEFAULT_LEASE
    ) -> None:
        super().__init__(lease)
        self._using = using

    @property
    def alias(self) -> str:
        alias = self._using or db.router.db_for_write(self._installed_model())
        if alias not in db.connections:
            raise ConfigurationError(f"the outbox's database {alias!r} is not in DATABASES")
        return alias

    def belongs_here(self) -> bool:
        """Whether the routers let `migrate` make the table in this database."""
        return db.router.allow_migrate_model(self.alias, self._installed_model())

    def require_table(self) -> None:
        with self._naming_a_missing_table():
            self._all_rows().filter(id=0).exists()

    def save(self, encoded: str, queue: str) -> str:
        with self._naming_a_missing_table():
            return str(self._all_rows().create(body=encoded, queue=stored_queue(queue)).pk)

    def fetch_unpublished(self, limit: int) -> list[OutboxRecord]:
        """Read the oldest rows without leasing them."""
        with self._table() as rows:
            return records_of(rows.order_by("id").values_list(*self._columns())[:limit])

    def mark_published(self, ids: list[str]) -> None:
        """Delete the rows."""
        with self._table() as rows:
            rows.filter(id__in=row_numbers(ids)).delete()

    def mark_failed(self, id: str, error: str) -> None:
        with self._table() as rows:
            rows.filter(id__in=row_numbers([id])).update(**_failure(error))

    def reserve(self, holder: str, limit: int) -> list[OutboxRecord]:
        """Lease the rows due for longest, but none ahead of an older row with its key."""
        now = time.time()
        with self._table() as rows:
            connection = db.connections[rows.db]
            due = rows.filter(due_at__lte=now)
            if not due.exists() and not connection.in_atomic_block:
                return []  # An idle relay takes no lock, which SQLite's IMMEDIATE mode would.
            in_turn = self._unless_behind(due, f"ahead.due_at > {self.table}.due_at")
            first = in_turn.order_by("due_at", "id").values_list("id", flat=True)
            # Outside the transaction: SQLite does not wait to turn a reader into a writer.
            ids = list(first[:limit])
            with _own_transaction(rows.db):
                if ids and connection.features.has_select_for_update_skip_locked:
                    ids = list(first.select_for_update(skip_locked=True)[:limit])
                due.filter(id__in=ids).update(holder=holder, due_at=now + self.lease)
                held = rows.filter(id__in=ids, holder=holder)
                # Another relay may have leased a key's older rows at the same moment.
                kept = self._unless_behind(held, f"ahead.holder <> {self.table}.holder")
                records = records_of(kept.order_by("id").values_list(*self._columns()))
                if len(records) < len(ids):
                    held.exclude(id__in=[each.id for each in records]).update(due_at=now)
                return records

    def renew(self, holder: str, ids: Sequence[str]) -> None:
        self._update_held(holder, ids, due_at=time.time() + self.lease)

    def release(self, holder: str, ids: Sequence[str], error: str, delay: float) -> None:
        self._update_held(holder, ids, due_at=time.time() + delay, **_failure(error))

    def _unless_behind(self, rows: Any, condition: str) -> Any:
        """Without those that have an older row with their key, `ahead`, that meets `condition`."""
        if not self._has_options():
            return rows
        table = self.table
        none_ahead = (
            f"NOT EXISTS (SELECT 1 FROM {table} ahead WHERE ahead.key_digest = {table}.key_digest"
            f" AND ahead.id < {table}.id AND {condition})"
        )
        return rows.filter(RawSQL(none_ahead, (), BooleanField()))

    def _columns(self) -> list[object]:
        return ["id", "body", "queue", "attempts", *[RawSQL("options", ())] * self._is_current]

    def _has_options(self) -> bool:
        """The model lacks these columns. A publish with a `connection=` not Django's adds them."""
        if not self._is_current:
            connection = db.connections[self.alias]
            with connection.cursor() as cursor:
                columns = connection.introspection.get_table_description(cursor, self.table)
            self._is_current = any(column.name == "key_digest" for column in columns)
        return self._is_current

    def _update_held(self, holder: str, ids: Sequence[str], **changes: object) -> None:
        with self._table() as rows:
            rows.filter(id__in=row_numbers(ids), holder=holder).update(**changes)

    def _installed_model(self) -> Any:
        # Looked up late, since Django imports this module before any model may load.
        try:
            return apps.get_model(self._model)
        except LookupError:
            raise ConfigurationError(
                f"add {self.app!r} to INSTALLED_APPS, and run migrate"
            ) from None

    def _all_rows(self) -> Any:
        return self._installed_model().objects.using(self.alias)

    @contextmanager
    def _naming_a_missing_table(self) -> Iterator[None]:
        try:
            yield
        except db.DatabaseError as error:
            if not _is_missing_table(error):
                raise
            option = "" if self.alias == db.DEFAULT_DB_ALIAS else f" --database {self.alias}"
            raise MissingTableError(
                f"the table {self.table!r}, which keeps messages until they are sent, is missing "
                f"from the database {self.alias!r}; run `manage.py migrate{option}`"
            ) from None

    @contextmanager
    def _table(self) -> Iterator[Any]:
        rows = self._all_rows()
        try:
            with self._naming_a_missing_table():
                yield rows
        except db.Error as error:
            connection = db.connections[rows.db]
            if not connection.in_atomic_block:
                connection.close_if_unusable_or_obsolete()
            raise database_error(self.table, error) from None


@contextmanager
def _own_transaction(alias: str) -> Iterator[None]:
    connection = db.connections[alias]
    if not connection.in_atomic_block and not connection.get_autocommit():
        raise open_transaction_error()
    with ExitStack() as stack:
        try:
            # A durable block refuses to nest, except in the one that TestCase opens.
            stack.enter_context(transaction.atomic(alias, durable=True))
        except RuntimeError:
            raise open_transaction_error() from None
        yield


def _is_missing_table(error: db.DatabaseError) -> bool:
    """Goes by psycopg's error codes, and by the error texts of SQLite, MySQL and Oracle."""
    codes = [getattr(error.__cause__, name, None) for name in ("sqlstate", "pgcode")]
    return "42P01" in codes or str(error).startswith(("no such table", "(1146,", "ORA-00942"))


def _failure(error: str) -> dict[str, object]:
    return {"attempts": F("attempts") + 1, "last_error": error}
