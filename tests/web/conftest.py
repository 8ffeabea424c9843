from contextlib import ExitStack

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from babelqueue import BabelQueue
from babelqueue.web import Access, Dashboard
from tests.web.support import Client, serving


@pytest.fixture(autouse=True)
def wait_for_actions(monkeypatch, patient_with_the_store):
    """On a busy machine even a short action would lead to its progress page."""
    monkeypatch.setattr("babelqueue.web.actions._WAIT_FOR_END", 30)


@pytest.fixture
def app():
    with BabelQueue("memory://", queue="orders") as app:
        yield app


@pytest.fixture
def mount(app):
    """`mount(app, **options)` serves a new dashboard under a path, and gives a client of it."""
    with ExitStack() as servers:

        def mount(app=app, authorize=lambda request: Access("ada"), **options):
            host = Starlette(
                routes=[Mount("/ops/q", Dashboard(app, authorize=authorize, **options))]
            )
            return Client(f"{servers.enter_context(serving(lambda port: host))}ops/q/")

        yield mount


@pytest.fixture
def client(mount):
    return mount()
