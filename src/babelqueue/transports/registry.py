"""Which transport a URL's scheme names."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Protocol

from babelqueue.core.urls import clean_url
from babelqueue.exceptions import ConfigurationError, UnsupportedError
from babelqueue.transports.base import Transport

ENTRY_POINT_GROUP = "babelqueue.transports"
"""Where other packages register their schemes. They cannot replace a built-in one."""

_REDIS_SCHEMES = [
    *(
        name + topology
        for name in ("redis", "rediss", "valkey", "valkeys")
        for topology in ("", "+cluster", "+sentinel")
    ),
    *("unix", "redis+socket", "valkey+socket"),
]
# Scheme: the module under `transports`, and the class.
_SCHEMES = {
    "sqlite": ("sqlite", "SqliteTransport"),
    "memory": ("sqlite", "InMemoryTransport"),
    **dict.fromkeys(("postgresql", "postgres"), ("postgres", "PostgresTransport")),
    **dict.fromkeys(_REDIS_SCHEMES, ("redis", "RedisTransport")),
    "amqp": ("amqp", "PikaTransport"),
    "amqps": ("amqp", "PikaTransport"),
    "kafka": ("kafka", "KafkaTransport"),
    "sqs": ("sqs", "SqsTransport"),
}


class Reinjector(Protocol):
    """Returns delayed messages to their queues, on brokers that do not do it themselves."""

    def run(self) -> object: ...
    def stop(self) -> None: ...
    def close(self) -> None: ...


def transport_for(url: str) -> Transport:
    """The transport that `url` names. Nothing is connected yet."""
    scheme = _scheme_of(url)
    if scheme not in _SCHEMES:
        return _from_entry_point(scheme, clean_url(str(url)))
    transport: Transport = getattr(_module_for(scheme), _SCHEMES[scheme][1])(url)
    return transport


def in_memory_like(transport: Transport) -> Transport:
    """An empty `memory://` queue with the limits of `transport`, which is not connected to."""
    in_memory: Transport = _module_for("memory").InMemoryTransport(like=transport)
    return in_memory


def reinjector_for(url: str, queues: Sequence[str]) -> Reinjector:
    scheme = _scheme_of(url)
    if scheme not in _SCHEMES:
        transport_for(url)  # It raises if the scheme is unknown.
    elif kind := getattr(_module_for(scheme), "RetryReinjector", None):
        reinjector: Reinjector = kind(url, work_topics=list(queues))
        return reinjector
    raise UnsupportedError("only Kafka and Redis need a reinjector; this broker holds delays")


def _scheme_of(url: str) -> str:
    scheme, separator, _ = clean_url(str(url)).partition("://")
    return scheme if separator else ""


def _module_for(scheme: str) -> ModuleType:
    return import_module(f"{__package__}.{_SCHEMES[scheme][0]}")


def _from_entry_point(scheme: str, url: str) -> Transport:
    from importlib.metadata import entry_points  # Slow to import, and to scan with.

    installed = entry_points(group=ENTRY_POINT_GROUP)
    found = {each.value: each for each in installed if each.name.lower() == scheme}
    if not found:
        names = [*(name for name in _SCHEMES if "+" not in name), *sorted(installed.names)]
        raise ConfigurationError(
            f"the broker URL must start with one of {', '.join(f'{name}://' for name in names)}, "
            "redis+cluster://, redis+sentinel:// or redis+socket://"
        )
    if len(found) > 1:
        raise ConfigurationError(
            f"{' and '.join(sorted(found))} are each installed for {scheme}://; keep only one"
        )
    ((target, entry_point),) = found.items()
    try:
        factory = entry_point.load()
    except (ImportError, AttributeError) as error:
        raise ConfigurationError(
            f"cannot load {target}, the transport for {scheme}://: {error}; reinstall its package"
        ) from error
    transport = factory(url)
    if not isinstance(transport, Transport):
        raise ConfigurationError(
            f"{target}, which is installed for {scheme}://, must return a Transport, "
            f"not {type(transport).__name__}"
        )
    return transport
