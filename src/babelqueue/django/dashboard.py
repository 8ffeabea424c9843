"""The dashboard in a Django project's `urlpatterns`, under WSGI or ASGI."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Unpack

from asgiref.sync import async_to_sync
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.urls import URLPattern, path
from django.views.decorators.csrf import csrf_exempt

from babelqueue.app import BabelQueue
from babelqueue.django.project import get_app
from babelqueue.web.access import Access, access_from, check_authorize
from babelqueue.web.context import Options
from babelqueue.web.requests import Request
from babelqueue.web.site import Site

Answer = Access | HttpResponseBase | None
Authorize = Callable[[HttpRequest], Answer | Awaitable[Answer]]


def dashboard_urls(
    app: BabelQueue | None = None, *, authorize: Authorize | None = None, **options: Unpack[Options]
) -> tuple[list[URLPattern], str, str]:
    """For `path("queues/", dashboard_urls(authorize=...))`. `app` defaults to the project's."""
    check_authorize(authorize)
    site = Site(lambda: app or get_app(), **options)

    @csrf_exempt  # `Site` has a check of its own, which needs no middleware.
    def view(incoming: HttpRequest, page: str = "") -> HttpResponseBase:
        assert authorize
        host = incoming.get_host()  # Raises unless ALLOWED_HOSTS has it.
        answer = authorize(incoming)
        if inspect.isawaitable(answer):
            answer = async_to_sync(_awaited)(answer)
        if isinstance(answer, HttpResponseBase):
            return answer
        access = access_from(answer)
        request = Request(
            incoming.method or "",
            page,
            incoming.META.get("QUERY_STRING", ""),
            incoming.headers,
            incoming.COOKIES,
            host,
            incoming.is_secure(),
            incoming.body if access and incoming.content_type != "multipart/form-data" else b"",
        )
        ours = site.respond(request, access)
        response = HttpResponse(ours.body, status=ours.status_code)
        for name, value in ours.headers.items():
            if name == "set-cookie":
                response.cookies.load(value)
            else:
                response[name] = value
        return response

    return [path("", view, name="overview"), path("<path:page>", view)], "babelqueue", "babelqueue"


async def _awaited(answer: Awaitable[Answer]) -> Answer:
    return await answer
