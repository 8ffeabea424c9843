"""Broker URLs: which transport a scheme names, and its options."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from types import ModuleType
from typing import Protocol, TypeVar
from urllib.parse import parse_qsl

from babelqueue.exceptions import ConfigurationError, UnsupportedError
from babelqueue.transports.base import Transport

T = TypeVar("T")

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
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_PADDING = re.compile(r"\A[\s\ufeff\u200b]+|[\s\ufeff\u200b]+\Z")
# Left by a secret that was put into the URL, such as a password before its @.
_LINE_END_OF_A_PART = re.compile(r"[\r\n]+(?=[:@,/?&])")


class Reinjector(Protocol):
    """Returns delayed messages to their queues, on brokers that do not do it themselves."""

    def run(self) -> object: ...
    def stop(self) -> None: ...
    def close(self) -> None: ...


def clean_url(url: str) -> str:
    """Without the padding and quotes that secrets and .env files add, and its scheme in lower case.

    Left in, they would become part of a name, and so choose another file, key or group.
    """
    if not isinstance(url, str):
        raise ConfigurationError(f"the URL must be text, not {type(url).__name__}")
    url = _PADDING.sub("", url)
    if url.startswith(("'", '"')) and url.endswith(url[0]):
        return clean_url(url[1:-1])
    url = _LINE_END_OF_A_PART.sub("", url)
    if "\r" in url or "\n" in url:
        raise ConfigurationError("the URL has a line break inside it; write it on one line")
    scheme, separator, rest = url.partition("://")
    return scheme.lower() + separator + rest


def default_url() -> str:
    return clean_url(os.environ.get("BABELQUEUE_URL", "")) or "sqlite://"


def without_secrets(url: str) -> str:
    """The scheme and the address. An unescaped password could be anywhere up to the last @."""
    scheme, _, rest = clean_url(url).partition("://")
    before, _, after = rest.rpartition("@")
    return f"{scheme}://{'' if '?' in before else after.partition('?')[0]}"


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


class UrlOptions:
    """A cleaned URL: its `base`, and its query string. Every transport and store starts here.

    Each option is taken once, so that leftovers can be refused.
    """

    def __init__(self, url: str) -> None:
        self.base, _, query = clean_url(url).partition("?")
        self.remaining = dict(parse_qsl(query, keep_blank_values=True))
        if any("@" in name for name in self.remaining):
            # What looks like an option is the end of a password, and must not be quoted.
            raise ConfigurationError("the URL's password has a '?' in it; write that as %3F")

    def take(self, name: str, convert: Callable[[str], T], default: T) -> T:
        if name not in self.remaining:
            return default
        try:
            return convert(self.remaining.pop(name))
        except ValueError as error:
            raise ConfigurationError(f"URL option {name!r} is wrong: {error}") from None

    def refuse_the_rest(self, known: str) -> None:
        if self.remaining:
            unknown = ", ".join(map(repr, self.remaining))
            raise ConfigurationError(f"unknown URL option {unknown}; the options are {known}")


def one_of(choices: Mapping[str, T]) -> Callable[[str], T]:
    def convert(text: str) -> T:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return choices[text.lower()]

    return convert


flag = one_of(_FLAGS)
