"""Turns values into text for a page. Escaping it as HTML is left to the templates."""

import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime

from babelqueue.admin.text import duration

MAX_SHOWN_CHARACTERS = 100_000
_MAX_INDENT = 24
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[{\[]\s*+[}\]]|[{}\[\],:]|[^\s{}\[\],:"]++', re.S)
_NOT_PLAIN = re.compile(r"[^ -~\n\t]+")
_URL_PASSWORD = re.compile(r"(://[^\s:/]{0,200}:)(\S+)")
_NAMED_PASSWORD = re.compile(
    r"""((?:password|passphrase|secret|token)(?:=|['"]: ?))(?:'[^'\n]*'|"[^"\n]*"|[^&\s]+)""",
    re.IGNORECASE,
)
_SECRET_NAME = re.compile(r"authorization|cookie|passw|secret|token|api.?key", re.IGNORECASE)


def visible(text: str) -> str:
    """With controls, direction overrides and lone surrogates spelt out as Python writes them."""
    return _NOT_PLAIN.sub(_spell_out, text)


def without_passwords(text: str) -> str:
    """For errors and tracebacks, which often quote the URL that could not be reached."""
    text = text[:MAX_SHOWN_CHARACTERS]
    return _NAMED_PASSWORD.sub(r"\1***", _URL_PASSWORD.sub(_mask_password, text))


def header_value(value: str, name: str) -> str:
    return "***" if _SECRET_NAME.search(name) else without_passwords(value)


def json_tokens(text: str) -> Iterator[tuple[str, str]]:
    """Indented JSON as pairs of a kind and a text. No value is parsed, so none is rounded."""
    tokens, depth = _JSON_TOKEN.findall(text), 0
    for token, following in zip(tokens, [*tokens[1:], ""], strict=False):
        if token in ("{", "[", ","):
            depth += token != ","
            yield "", token + _new_line(depth)
        elif token in ("}", "]"):
            depth -= 1
            yield "", _new_line(depth) + token
        elif token == ":":
            yield "", ": "
        elif token[0] == '"':
            yield "key" if following == ":" else "string", token
        else:
            yield "" if token[0] in "{[" else "literal", token


def compact(number: float) -> str:
    """For a chart's scale: "7.5", "950", "12k"."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= size:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}" if number < 100 else f"{number:.0f}"


def bytes_text(size: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.{1 if size < 10 * scale else 0}f} {unit}"
    return f"{size} bytes"


def moment(when: datetime | float | None) -> datetime | None:
    """From Unix seconds. None if they are out of range, as another producer's may be."""
    if when is None or isinstance(when, datetime):
        return when and when.astimezone(UTC)
    try:
        return datetime.fromtimestamp(when, UTC)
    except (OverflowError, ValueError, OSError):
        return None


def relative(when: datetime) -> str:
    age = time.time() - when.timestamp()
    if abs(age) < 1:
        return "now"
    return f"{duration(age)} ago" if age > 0 else f"in {duration(-age)}"


def _mask_password(url: re.Match[str]) -> str:
    start, rest = url.groups()
    if "@" in rest:
        return f"{start}***{rest[rest.rindex('@') :]}"
    # A text that was cut short may have lost the @ that marks a password.
    return f"{start}***…" if rest.endswith("…") else url[0]


def _new_line(depth: int) -> str:
    return "\n" + "  " * min(depth, _MAX_INDENT)


def _spell_out(match: re.Match[str]) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in match[0])
