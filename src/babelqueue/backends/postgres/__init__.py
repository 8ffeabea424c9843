"""A PostgreSQL database: its URL options, connections and schema."""

from babelqueue.exceptions import missing_extra

try:
    import psycopg  # noqa: F401
except ImportError as error:
    raise missing_extra("PostgreSQL", "psycopg", "postgres") from error
