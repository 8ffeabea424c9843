"""The dashboard on a server of its own, which lets in whoever has its token."""

import hmac
import re
import socket
from collections.abc import Collection
from typing import Unpack

import uvicorn
from starlette.requests import Request as AsgiRequest
from starlette.responses import RedirectResponse, Response

from babelqueue.app import BabelQueue
from babelqueue.web.access import Access
from babelqueue.web.asgi import Dashboard, request_from
from babelqueue.web.context import Options
from babelqueue.web.pages import PAGES
from babelqueue.web.requests import HttpError, Request, link_with
from babelqueue.web.security import HEADERS, is_same, set_cookie

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
_PORT = re.compile(r":[0-9]{1,5}\Z")


class TokenDashboard(Dashboard):
    def __init__(
        self,
        app: BabelQueue,
        token: str,
        *,
        port: int,
        hosts: Collection[str] = (),
        read_only: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(app, authorize=self._check, **options)
        self._token = token
        # Browsers share cookies among the ports of a host, so each port needs a name of its own.
        self._cookie = f"babelqueue_session_{port}"
        self._session = hmac.digest(token.encode(), b"session", "sha256").hex()
        self._hosts = {*LOOPBACK_NAMES, *(_PORT.sub("", host.lower()) for host in hosts)}
        self._read_only = read_only

    def _check(self, incoming: AsgiRequest) -> Access | Response | None:
        if incoming.headers.get("x-forwarded-proto") == "https":
            # Any client may send this header, since it only makes cookies Secure.
            incoming.scope["scheme"] = "https"
        request = request_from(incoming)
        try:
            # Another site can point its own name at this address, but cannot change the name.
            if _PORT.sub("", request.host.lower()) not in self._hosts:
                remedy = "Start the dashboard with --allow-host to serve it under this name."
                raise HttpError(400, "That host name is not allowed", remedy)
            if is_same(request.query.get("token"), self._token):
                return self._sign_in(request)
            if is_same(request.cookies.get(self._cookie, ""), self._session):
                address = incoming.client.host if incoming.client else "an unknown address"
                return Access(f"token holder at {address}", read_only=self._read_only)
            if request.path.startswith("static/"):
                return None
            remedy = (
                "Open the address that “babelqueue dashboard” printed, or paste its token here."
            )
            raise HttpError(401, "This dashboard needs its token", remedy)
        except HttpError as error:
            return self.site.refuse(request, error)

    def _sign_in(self, request: Request) -> Response:
        """Redirects, so that the token stays out of the address bar, bookmarks and shared links."""
        others = [pair for pair in request.query.pairs if pair[0] != "token"]
        address = link_with(request.path, others) if request.path in PAGES else "/"
        response = RedirectResponse(address, 303, HEADERS)
        set_cookie(response, request, self._cookie, self._session)
        return response


def serve(dashboard: Dashboard, listener: socket.socket) -> None:
    """Until SIGINT or SIGTERM."""
    config = uvicorn.Config(
        dashboard,
        proxy_headers=False,  # Any local client could choose the address that is logged for it.
        access_log=False,  # It would hold the token.
        log_config=None,
        log_level="warning",
        lifespan="off",
        ws="none",
        server_header=False,
        timeout_graceful_shutdown=3,
    )
    uvicorn.Server(config).run([listener])
