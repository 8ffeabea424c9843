"""One connection, driven through psycopg's libpq layer.

psycopg's cursors wait for ever on a silent server, and cost more than a small publish does.
"""

import os
import select
import time
from typing import Any

import psycopg
from psycopg import pq
from psycopg.adapt import PyFormat, Transformer
from psycopg.errors import error_from_result

from babelqueue.backends.postgres.options import Options

Row = tuple[Any, ...]

_TEXT, _BINARY = pq.Format.TEXT, pq.Format.BINARY
_FAILED = pq.ExecStatus.FATAL_ERROR


class Prepared(str):
    """A statement that the server parses only once, unless a pooler is in between."""

    __slots__ = ()


class Connection:
    """In autocommit mode, for one thread at a time."""

    def __init__(self, options: Options) -> None:
        self._pid = os.getpid()
        self._owner = psycopg.connect(autocommit=True, **options.libpq)  # type: ignore[arg-type]
        self._pgconn = self._owner.pgconn
        self._socket = self._pgconn.socket
        self._transformer = Transformer(self._owner)
        self._prepared: dict[str, bytes] = {}
        self.timeout = options.socket_timeout
        """Seconds for which the server may be silent during a statement."""
        ((backend_pid, isolation, self.server_version),) = self.query(
            "SELECT pg_backend_pid(), current_setting('default_transaction_isolation'),"
            " current_setting('server_version_num')::int"
        )
        self.is_pooled = backend_pid != self._pgconn.backend_pid
        """Whether a pooler such as PgBouncer is in between. It reports a process id of its own."""
        self.is_read_committed = isolation == "read committed"

    def query(self, statement: str, *parameters: object) -> list[Row]:
        """Run one statement, whose placeholders are $1, $2 and so on, and return its rows.

        The server infers each parameter's type, so cast those that are ambiguous. `bytes` are
        sent as they are, in binary format. Raises psycopg's errors.
        """
        values: list[Any] = []
        formats = []
        for value in parameters:
            is_binary = value is None or isinstance(value, bytes)
            values.append(value if is_binary else self._as_text(value))
            formats.append(_BINARY if is_binary else _TEXT)
        if isinstance(statement, Prepared) and not self.is_pooled:
            name = self._prepared.get(statement) or self._prepare(statement)
            self._pgconn.send_query_prepared(name, values, formats, _BINARY)
        else:
            self._pgconn.send_query_params(statement.encode(), values, None, formats, _BINARY)
        result = self._result()
        if not result.ntuples:
            return []
        self._transformer.set_pgresult(result)
        rows = self._transformer.load_rows(0, result.ntuples, tuple)
        self._transformer.set_pgresult(None)
        return rows

    def run_script(self, statements: str) -> None:
        """Several statements without parameters, in one round trip and one transaction."""
        self._pgconn.send_query(statements.encode())
        self._result()

    def notifications(self, timeout: float) -> list[str]:
        """The payloads that have arrived for LISTEN. Waits up to `timeout` if there are none."""
        payloads = self._take_notifications()
        if not payloads and self._wait(select.POLLIN, timeout):
            self._pgconn.consume_input()
            return self._take_notifications()
        return payloads

    def is_idle(self) -> bool:
        """False if it is closed, in a transaction or in the middle of a statement."""
        return self._pgconn.transaction_status == pq.TransactionStatus.IDLE

    def is_in_transaction(self) -> bool:
        """Whether it is between two statements of a transaction, which may have failed."""
        status = pq.TransactionStatus
        return self._pgconn.transaction_status in (status.INTRANS, status.INERROR)

    def was_dropped(self) -> bool:
        """An idle connection has something to read only when the server is closing it."""
        return self._wait(select.POLLIN, 0)

    def close(self) -> None:
        self._owner.close()

    def __del__(self) -> None:
        if hasattr(self, "_owner") and self._pid == os.getpid():
            self.close()

    def _prepare(self, statement: str) -> bytes:
        name = b"babelqueue_%d" % len(self._prepared)
        self._pgconn.send_prepare(name, statement.encode())
        self._result()
        self._prepared[statement] = name
        return name

    def _as_text(self, value: object) -> Any:
        if isinstance(value, str):
            return str.encode(value)  # Also for an enum, whose name psycopg would send.
        if type(value) is int:
            return str(value).encode()
        return self._transformer.get_dumper(value, PyFormat.TEXT).dump(value)

    def _take_notifications(self) -> list[str]:
        return [each.extra.decode() for each in iter(self._pgconn.notifies, None)]

    def _result(self) -> pq.abc.PGresult:
        """The last statement's result, once the server has committed or rolled back."""
        pgconn = self._pgconn
        while pgconn.flush():
            self._receive(select.POLLIN | select.POLLOUT)
        results = []
        while True:
            while pgconn.is_busy():
                self._receive(select.POLLIN)
            if (result := pgconn.get_result()) is None:
                break
            results.append(result)
        if results[-1].status == _FAILED:
            raise error_from_result(next(each for each in results if each.status == _FAILED))
        return results[-1]

    def _receive(self, events: int) -> None:
        started = time.monotonic()
        if not self._wait(events, self.timeout):
            raise psycopg.OperationalError(f"no answer for {time.monotonic() - started:.0f} s")
        self._pgconn.consume_input()

    def _wait(self, events: int, timeout: float) -> bool:
        poller = select.poll()
        poller.register(self._socket, events)
        return bool(poller.poll(min(timeout, 86_400) * 1000))
