"""Text rules that every language's SDK shares."""

from typing import TypeGuard

from babelqueue.exceptions import InvalidPayloadError

BLANK = " \t\n\v\f\r"
"""Unicode spaces are content, so a bare `str.strip()` is wrong here."""


def has_text(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and bool(value.strip(BLANK))


def to_bytes(body: str | bytes) -> bytes:
    """A raw body as bytes. Surrogate escapes, as `pop` makes them, turn back into their bytes."""
    if isinstance(body, bytes):
        return body
    if not isinstance(body, str):
        raise InvalidPayloadError(f"a body must be text or bytes, not {type(body).__name__}")
    try:
        return body.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise InvalidPayloadError(f"the body has a lone surrogate at {error.start}") from None


def well_formed(text: str) -> str:
    """`text` with lone surrogates spelt out, so that it can be written as UTF-8."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def bounded(text: str, limit: int) -> str:
    """Cut out the middle: an error's cause is at its start, and a traceback's at its end."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} … {text[-limit // 2 :]}"
    return well_formed(text)


def pointer_to(parent: str, name: object) -> str:
    """The JSON pointer (RFC 6901) of a member or element of `parent`."""
    return f"{parent}/{well_formed(str(name)).replace('~', '~0').replace('/', '~1')}"
