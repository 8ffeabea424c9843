"""A request as every host hands it over, and the addresses that pages link to.

Names and ids travel in the query string, where no proxy or browser resolves their slashes and dots.
Every address is relative, so the dashboard works under any path and can redirect to no other site.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import parse_qsl, quote, urlencode

MAX_BODY_BYTES = 256 * 1024
_MAX_FIELDS = 300


class HttpError(Exception):
    def __init__(self, status: int, title: str, detail: str = "") -> None:
        super().__init__(detail or title)
        self.status = status
        self.title = title
        self.detail = detail


def bad_request(detail: str) -> HttpError:
    return HttpError(400, "That request is not valid", detail)


class Fields:
    """A query string or a form. An empty field counts as missing."""

    def __init__(self, encoded: str) -> None:
        try:
            self.pairs = parse_qsl(encoded, errors="surrogatepass", max_num_fields=_MAX_FIELDS)
        except ValueError:
            raise bad_request("Its fields are not UTF-8, or there are too many.") from None

    def all(self, name: str) -> list[str]:
        return [value for key, value in self.pairs if key == name]

    def get(self, name: str, default: str = "") -> str:
        return next(iter(self.all(name)), default)

    def require(self, name: str) -> str:
        if not (value := self.get(name)):
            raise bad_request(f"It has no {name}.")
        return value

    def choice(self, name: str, choices: tuple[str, ...]) -> str:
        """The first of `choices` is the default."""
        if (value := self.get(name, choices[0])) not in choices:
            raise bad_request(f"Its {name} must be one of {', '.join(choices)}.")
        return value

    def number(self, name: str) -> int:
        value = self.require(name)
        if not (value.isascii() and value.isdigit() and len(value) < 19):
            raise bad_request(f"Its {name} must be a whole number.")
        return int(value)


@dataclass
class Request:
    method: str
    path: str
    """Below the mount, without a leading slash."""
    query_string: str
    headers: Mapping[str, str]
    """Names are not case-sensitive."""
    cookies: Mapping[str, str]
    host: str
    is_secure: bool
    body: bytes = b""
    """A host need read no more than just past `MAX_BODY_BYTES`."""

    @cached_property
    def query(self) -> Fields:
        return Fields(self.query_string)

    @cached_property
    def fields(self) -> Fields:
        """The query string and the form together."""
        if len(self.body) > MAX_BODY_BYTES:
            raise HttpError(413, "That request is too large")
        return Fields(f"{self.query_string}&{self.body.decode('latin-1')}")


def link(page: str, /, **fields: object) -> str:
    """Fields that are None or empty are left out."""
    return link_with(page, [(key, str(it)) for key, it in fields.items() if it not in (None, "")])


def link_with(page: str, pairs: list[tuple[str, str]]) -> str:
    query = urlencode(pairs, errors="surrogatepass", quote_via=quote)
    return f"./{page}?{query}" if query else f"./{page}"
