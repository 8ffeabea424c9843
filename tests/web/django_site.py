"""A Django project with the dashboard under /ops/, for WSGI and ASGI servers."""

import os

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.urls import path

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["127.0.0.1"],
    SECRET_KEY="for tests",
    MIDDLEWARE=["django.middleware.csrf.CsrfViewMiddleware"],
    BABELQUEUE={"broker_url": os.environ["SITE_BROKER"], "queue": "orders"},
)
wsgi, asgi = get_wsgi_application(), get_asgi_application()

from babelqueue.django.dashboard import dashboard_urls  # noqa: E402
from babelqueue.web import Access  # noqa: E402


async def authorize(request):
    user = request.COOKIES.get("user")
    return Access(user, read_only=user != "ada") if user else None


urlpatterns = [path("ops/", dashboard_urls(authorize=authorize))]
