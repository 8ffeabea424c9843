"""Cleans a URL, and reads its options."""

import os
import re
from collections.abc import Callable, Mapping
from typing import TypeVar
from urllib.parse import parse_qsl

from babelqueue.exceptions import ConfigurationError

T = TypeVar("T")

_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_PADDING = re.compile(r"\A[\s\ufeff\u200b]+|[\s\ufeff\u200b]+\Z")
# Left by a secret that was put into the URL, such as a password before its @.
_LINE_END_OF_A_PART = re.compile(r"[\r\n]+(?=[:@,/?&])")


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
