"""The messages of a run. A message's number decides its bytes and whether its handler fails."""

from msgspec import Raw

from tests.support import FRAGILE_DATA

URN = "urn:chaos:job"
MAX_ATTEMPTS = 3
FOREIGN = "foreign"
"""Starts the trace id of a message that is written as another language would."""
# `publish` refuses a lone surrogate, so only foreign messages have one.
_PUBLISHABLE_DATA = FRAGILE_DATA.replace(rb"\udc80", rb"\u00e9")


def payload_of(number):
    return {"n": number, "fragile": Raw(_PUBLISHABLE_DATA), "padding": _padding(number)}


def foreign_body(number, send):
    meta = b'{"id":"%b","queue":"chaos","lang":"go","schema_version":1,"created_at":1}'
    members = URN.encode(), send.encode(), _data(number, send), meta % send.encode()
    return b'{"job":"%b","trace_id":"%b","data":%b,"meta":%b,"attempts":0}' % members


def is_intact(number, send, body):
    return b'"data":%b,' % _data(number, send) in body


def always_fails(number):
    return number % 50 == 7


def fails(number, attempts):
    """One in fifty always fails, and one in twenty fails once."""
    return always_fails(number) or (number % 20 == 3 and attempts == 0)


def _data(number, send):
    fragile = FRAGILE_DATA if send.startswith(FOREIGN) else _PUBLISHABLE_DATA
    return b'{"n":%d,"fragile":%b,"padding":"%b"}' % (number, fragile, _padding(number).encode())


def _padding(number):
    """Most are small, and one in a thousand is too large for one read of a socket."""
    return "é" * (50_000 if number % 1000 == 999 else number % 50)
