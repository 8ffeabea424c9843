"""The headers of every response, and the defence against requests forged by other sites."""

import hmac
import re
import secrets
from urllib.parse import urlsplit

from starlette.responses import Response

from babelqueue.web.requests import HttpError, Request

HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    # Under no-referrer, browsers send "Origin: null" even with the dashboard's own forms.
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}
CSRF_COOKIE = "babelqueue_csrf"
_CSRF_TOKEN = re.compile(r"[0-9a-f]{32}")


def is_same(given: str, expected: str) -> bool:
    """In constant time, whatever characters `given` has."""
    return hmac.compare_digest(given.encode(errors="backslashreplace"), expected.encode())


def csrf_token_for(request: Request) -> str:
    """It is kept only in the browser's cookie, so any server process can check it."""
    token = request.cookies.get(CSRF_COOKIE, "")
    return token if _CSRF_TOKEN.fullmatch(token) else secrets.token_hex(16)


def check_csrf(request: Request) -> None:
    """A sibling site can plant the cookie, so the browser must also vouch for the origin."""
    if not _is_from_own_page(request):
        raise HttpError(403, "That request came from another site", "Nothing was changed.")
    if not is_same(request.fields.get("csrf"), csrf_token_for(request)):
        raise HttpError(
            403, "That form has expired", "Nothing was changed. Reload its page and try again."
        )


def set_cookie(response: Response, request: Request, name: str, value: str) -> None:
    """Without a path, the browser keeps it for the path of the mount. An empty value deletes it."""
    max_age = None if value else 0
    response.set_cookie(name, value, max_age, path=None, secure=request.is_secure, httponly=True)


def _is_from_own_page(request: Request) -> bool:
    if (site := request.headers.get("sec-fetch-site")) is not None:
        return site == "same-origin"
    # Over plain HTTP, browsers send only Origin. A client that sends neither is not a browser.
    origin = request.headers.get("origin")
    try:
        return origin is None or urlsplit(origin).netloc == request.host
    except ValueError:
        return False
