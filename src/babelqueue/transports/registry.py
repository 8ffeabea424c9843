"""Which transport a URL's scheme names."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Protocol

from babelqueue.core.urls import clean_url
from babelqueue.exceptions import ConfigurationError, UnsupportedError
from babelqueue.transports.base import Transport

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
    module, name = _lookup(url)
    transport: Transport = getattr(module, name)(url)
    return transport


def reinjector_for(url: str, queues: Sequence[str]) -> Reinjector:
    module, _ = _lookup(url)
    if not hasattr(module, "RetryReinjector"):
        raise UnsupportedError("only Kafka and Redis need a reinjector; this broker holds delays")
    reinjector: Reinjector = module.RetryReinjector(url, work_topics=list(queues))
    return reinjector


def _lookup(url: str) -> tuple[ModuleType, str]:
    scheme, separator, _ = clean_url(str(url)).partition("://")
    if not separator or scheme not in _SCHEMES:
        known = ", ".join(f"{name}://" for name in _SCHEMES if "+" not in name)
        raise ConfigurationError(
            f"the broker URL must start with one of {known}, "
            "redis+cluster://, redis+sentinel:// or redis+socket://"
        )
    module, name = _SCHEMES[scheme]
    return import_module(f"{__package__}.{module}"), name
