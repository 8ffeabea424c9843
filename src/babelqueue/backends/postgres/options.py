"""Reads postgresql:// URLs. Whatever is not an option of ours goes to libpq."""

import os
import re
from urllib.parse import unquote

from psycopg import Error, pq
from psycopg.conninfo import conninfo_to_dict

from babelqueue.core.urls import UrlOptions, clean_url
from babelqueue.exceptions import ConfigurationError, seconds

DEFAULT_SCHEMA = "babelqueue"
_OURS = ("schema", "retry_after", "keep_finished", "pool_size", "socket_timeout", "poll_interval")
_SCHEMA_NAME = re.compile(r"(?!pg_)[A-Za-z0-9_-]{1,63}")
_ALSO_IN_A_PLACE = ("hostaddr", "service", "user")
_LIBPQ_DEFAULTS = {
    "fallback_application_name": "babelqueue",
    "connect_timeout": "5",
    # With several hosts in the URL, this finds the primary again after a failover.
    "target_session_attrs": "read-write",
    "keepalives_idle": "30",
}


class Options:
    def __init__(self, url: str) -> None:
        query = UrlOptions(url)
        if re.match(r"[^/]*//[^/@]*\?[^/]*@", clean_url(url)):
            # libpq reads all of that as the user and password, so none of it may be quoted.
            raise ConfigurationError(
                "the URL has a '?' before an '@'; write %3F in a password, or %40 in an option"
            )
        self.schema = query.take("schema", _schema_name, DEFAULT_SCHEMA)
        self.lease = query.take("retry_after", _positive_seconds, 90.0)
        self.keep_finished = query.take("keep_finished", _seconds, 0.0)
        self.pool_size = query.take("pool_size", _count, 3)
        self.socket_timeout = query.take("socket_timeout", _positive_seconds, 10.0)
        self.poll_interval: float | None = query.take("poll_interval", _positive_seconds, None)
        known = {each.keyword.decode(): each.envvar for each in pq.Conninfo.get_defaults()}
        for name in (*known, "ssl"):
            query.remaining.pop(name, None)
        query.refuse_the_rest(f"{', '.join(_OURS)} and libpq's, such as sslmode")
        given = _libpq_parameters(clean_url(url))
        defaults = {
            name: value
            for name, value in _LIBPQ_DEFAULTS.items()
            if (known[name] or b"").decode() not in os.environ
        }
        self.libpq = defaults | given | {"client_encoding": "UTF8"}
        """For `psycopg.connect`. It may hold the password."""
        host, port, database = (given.get(name) for name in ("host", "port", "dbname"))
        self.place = host, port, database, self.schema, *map(given.get, _ALSO_IN_A_PLACE)
        """Equal for URLs that name one schema and role in the same words, whatever else differs."""
        self.name = "".join(
            ["PostgreSQL", f" at {host}" * bool(host), f":{port}" * bool(host and port)]
        ) + f" (database {database})" * bool(database)
        """For errors. It holds no secret."""


def _libpq_parameters(url: str) -> dict[str, str]:
    base, _, query = url.partition("?")
    credentials = base.partition("://")[2].rpartition("@")[0]
    if "@" in credentials or "/" in credentials:
        # libpq would take a part of the password for the host, and quote it in errors.
        raise ConfigurationError(
            "the URL's user, password or database has an '@' or '/' in it; write %40 or %2F"
        )
    theirs = [each for each in query.split("&") if unquote(each.partition("=")[0]) not in _OURS]
    try:
        parsed = conninfo_to_dict(f"{base}?{'&'.join(filter(None, theirs))}")
    except (Error, UnicodeError):  # Its text may quote the password.
        parsed = None
    if parsed is None or not re.fullmatch(r"[\d,]*", str(parsed.get("port", ""))):
        raise ConfigurationError(
            "PostgreSQL's URL is postgresql://user:password@host:port/database?option=value, "
            "with special characters percent-encoded, such as %25 for '%'"
        )
    return {name: str(value) for name, value in parsed.items()}


def _schema_name(text: str) -> str:
    if not _SCHEMA_NAME.fullmatch(text):
        raise ValueError("use 1 to 63 ASCII letters, digits, '_' or '-', not starting with pg_")
    return text


def _seconds(text: str) -> float:
    return seconds("it", float(text))


def _positive_seconds(text: str) -> float:
    if not _seconds(text):
        raise ValueError("it must be more than 0 seconds")
    return float(text)


def _count(text: str) -> int:
    if int(text) < 1:
        raise ValueError("it must be at least 1")
    return int(text)
