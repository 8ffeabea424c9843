"""The PostgreSQL transport. Its hot paths are functions in `backends/postgres/sql`."""

from babelqueue.transports.postgres.transport import PostgresTransport

__all__ = ["PostgresTransport"]
