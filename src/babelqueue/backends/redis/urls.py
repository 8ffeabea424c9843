"""Turns a URL or a client into a way to connect."""

import re
import socket
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote, urlencode, urlsplit

import redis
from redis.connection import parse_url

from babelqueue.backends.redis.cluster import ClusterDirectory
from babelqueue.backends.redis.connections import Connect
from babelqueue.backends.redis.endpoint import EndpointConnection
from babelqueue.backends.redis.routing import Address, RoutedConnection
from babelqueue.backends.redis.sentinel import SentinelDirectory
from babelqueue.core.urls import UrlOptions
from babelqueue.exceptions import ConfigurationError

# Options of redis-py's pool and command layer, which our connections do not use.
_UNUSED = ("retry", "health_check_interval", "max_connections", "maint", "orig_", "oss_")
_FOR_DISCOVERY = ("username", "password", "protocol", "socket_timeout", "socket_connect", "ssl_")
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
# These defaults are redis-py 8's. Older releases wait for ever on a silent server.
_TCP_DEFAULTS = {
    "socket_keepalive": True,
    "socket_keepalive_options": {
        getattr(socket, name): value for name, value in _KEEPALIVE.items() if hasattr(socket, name)
    },
}
_TIMEOUT = 5.0


class _Form(NamedTuple):
    """One kind of URL."""

    example: str
    path: str
    port: int


_FORMS = {
    "": _Form("redis://user:password@host:6379/0", r"/?\d*/?", 6379),
    "socket": _Form("unix://user:password@/path/redis.sock?db=0", r"/.+", 0),
    "cluster": _Form("redis+cluster://user:password@host1:6379,host2:6379", r"(/0?)?", 6379),
    "sentinel": _Form(
        "redis+sentinel://user:password@host1:26379,host2:26379/service/0",
        r"/(?P<service>[^/@]+)(/(?P<db>\d*))?",
        26379,
    ),
}


class _Location(NamedTuple):
    hosts: list[Address]
    service: str
    settings: dict[str, Any]
    """For a redis-py connection to any of the servers."""


def check_prefix(value: str) -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise ConfigurationError(f"the key prefix must be printable text, not {value!r}")
    return value


def connect_like(client: redis.Redis) -> Connect:
    """Connections with the client's address and credentials. Its own are left alone."""
    if not isinstance(client, redis.Redis):
        raise ConfigurationError(f"client must be a redis.Redis, not {type(client).__name__}")
    pool = client.connection_pool
    settings = {k: v for k, v in pool.connection_kwargs.items() if not k.startswith(_UNUSED)}
    return partial(EndpointConnection, partial(pool.connection_class, **_completed(settings)))


def topology(url: str) -> str:
    """What follows the + in the scheme: "cluster", "sentinel", "socket", or nothing."""
    scheme = url.partition("://")[0]
    return "socket" if scheme == "unix" else scheme.partition("+")[2]


def connect_to(options: UrlOptions) -> Connect:
    """Connections to the URL, with its remaining options."""
    kind = topology(options.base)
    hosts, service, settings = _locate(options, kind)
    sentinel_login = {
        name: options.take(f"sentinel_{name}", str, None)
        for name in ("username", "password")
        if kind == "sentinel"
    }
    connection_class = settings.pop("connection_class", redis.Connection)
    if kind != "socket":
        settings |= _TCP_DEFAULTS
    for name, text in options.remaining.items():
        settings |= _setting(connection_class, name, text)
    if is_secure := connection_class is redis.SSLConnection:
        # redis-py 5 does not check the host's name unless told to.
        is_verified = settings.get("ssl_cert_reqs") != "none"
        settings["ssl_check_hostname"] = is_verified and settings.get("ssl_check_hostname", True)
    settings = _completed(settings)
    connection = partial(connection_class, **settings)
    if kind in ("", "socket"):
        return partial(EndpointConnection, connection)
    if kind == "sentinel":
        discovery = {k: v for k, v in settings.items() if k.startswith(_FOR_DISCOVERY)}
        discovery["ssl"] = is_secure
        sentinels = SentinelDirectory(hosts, service, discovery | sentinel_login)
        return partial(RoutedConnection, sentinels, connection)
    if settings.get("db"):
        raise ConfigurationError("a cluster has only database 0; leave the option 'db' out")
    return partial(RoutedConnection, ClusterDirectory(hosts, connection), connection)


def _completed(settings: dict[str, Any]) -> dict[str, Any]:
    timeouts = {
        name: settings.get(name) or _TIMEOUT
        for name in ("socket_timeout", "socket_connect_timeout")
    }
    return settings | timeouts | {"decode_responses": False}


def _as_redis_py_spells_it(name: str, text: str) -> dict[str, str]:
    """Celery has its own spelling for two options."""
    if name == "ssl_cert_reqs":
        return {name: text.lower().removeprefix("cert_")}
    return {"db": text.removeprefix("/") or "0"} if name == "virtual_host" else {name: text}


def _setting(connection_class: type, name: str, text: str) -> dict[str, Any]:
    try:
        query = urlencode(_as_redis_py_spells_it(name, text))
        setting = dict(parse_url(f"redis://?{query}"))  # type: ignore[no-untyped-call]
        if not setting or name.startswith(_UNUSED):
            raise ValueError
        connection_class(**setting)
    except (TypeError, ValueError, AttributeError, redis.RedisError):
        raise ConfigurationError(
            f"URL option {name!r} is unknown or has a wrong value; the options are laravel, "
            "prefix, retry_after and those of a redis-py connection, such as socket_timeout "
            "or, with rediss://, ssl_ca_certs"
        ) from None
    return setting


def _locate(options: UrlOptions, kind: str) -> _Location:
    # A password with an unescaped / ? or # spills into the other parts, so none is ever quoted.
    form = _FORMS.get(kind, _FORMS[""])
    try:
        scheme, _, rest = options.base.partition("://")
        authority, slash, tail = rest.partition("/")
        path = re.fullmatch(form.path, slash + tail)
        if "#" in rest or not path or kind not in _FORMS:
            raise ValueError
        scheme = scheme.partition("+")[0].replace("valkey", "redis")
        login, _, hosts = authority.rpartition("@")
        if kind == "socket" and hosts not in ("", "localhost"):
            raise ValueError  # redis-py would drop it, and so the first folder of the path.
        if kind in ("", "socket"):
            url = f"{'unix' if kind else scheme}://{rest}"
            return _Location([], "", dict(parse_url(url)))  # type: ignore[no-untyped-call]
        named = path.groupdict("")
        bare = f"{scheme}://{login}@/{named.get('db', '')}"
        return _Location(
            [_address(host, form.port) for host in hosts.split(",")],
            unquote(named.get("service", "")),
            dict(parse_url(bare)),  # type: ignore[no-untyped-call]
        )
    except ValueError:
        raise ConfigurationError(
            f"a Redis URL looks like {form.example}, "
            "with any special characters in the password percent-encoded"
        ) from None


def _address(text: str, default_port: int) -> Address:
    parts = urlsplit(f"//{text}")
    if not parts.hostname:
        raise ValueError
    return parts.hostname, parts.port or default_port
