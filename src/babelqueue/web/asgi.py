"""The dashboard as an ASGI app, to mount in Starlette, FastAPI or any other."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Unpack

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.requests import Request as AsgiRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from babelqueue.app import BabelQueue
from babelqueue.web.access import Access, access_from, check_authorize
from babelqueue.web.context import Options
from babelqueue.web.requests import MAX_BODY_BYTES, Request
from babelqueue.web.site import Site

Answer = Access | Response | None
Authorize = Callable[[AsgiRequest], Answer | Awaitable[Answer]]


class Dashboard:
    """`authorize` takes Starlette's request. It returns an `Access`, None, or a response."""

    def __init__(
        self, app: BabelQueue, *, authorize: Authorize | None = None, **options: Unpack[Options]
    ) -> None:
        check_authorize(authorize)
        assert authorize
        self._authorize = authorize
        self.site = Site(lambda: app, **options)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif scope["type"] == "http":
            try:
                response = await self._respond(AsgiRequest(scope, receive))
            except ClientDisconnect:
                return
            await response(scope, receive, send)

    async def _respond(self, incoming: AsgiRequest) -> Response:
        # A plain function may block, and calling an async one only makes its coroutine.
        answer = await run_in_threadpool(self._authorize, incoming)
        if inspect.isawaitable(answer):
            answer = await answer
        if isinstance(answer, Response):
            return answer
        access, request = access_from(answer), request_from(incoming)
        if access and request.method == "POST":
            async for chunk in incoming.stream():
                request.body += chunk
                if len(request.body) > MAX_BODY_BYTES:
                    break
        return await run_in_threadpool(self.site.respond, request, access)


def request_from(incoming: AsgiRequest) -> Request:
    scope = incoming.scope
    path, mount = scope["path"], scope.get("root_path", "").rstrip("/")
    # Some servers and frameworks have already taken the mount's path off.
    below = path[len(mount) :] if f"{path}/".startswith(f"{mount}/") else path
    return Request(
        incoming.method,
        below.removeprefix("/"),
        scope["query_string"].decode("latin-1"),
        incoming.headers,
        incoming.cookies,
        incoming.headers.get("host", ""),
        scope.get("scheme") == "https",
    )
