"""pytest fixtures. Every run of pytest loads this, so each imports what it needs when used."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from babelqueue import BabelQueue
    from babelqueue.testing import Recording


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("babelqueue_app", "MODULE:APP, for the fixture of this name")


@pytest.fixture
def babelqueue_app(pytestconfig: pytest.Config) -> Iterator["BabelQueue"]:
    """Your app, on an empty queue and state store in memory."""
    from babelqueue.testing import isolate

    with isolate(_find_app(pytestconfig.getini("babelqueue_app"))) as app:
        yield app


@pytest.fixture
def babelqueue_published(babelqueue_app: "BabelQueue") -> Iterator["Recording"]:
    """What that app has published during this test."""
    from babelqueue.testing import record

    with record(babelqueue_app) as published:
        yield published


def _find_app(target: str) -> "BabelQueue":
    from pkgutil import resolve_name

    from babelqueue import BabelQueue

    if target:
        if isinstance(app := resolve_name(target), BabelQueue):
            return app
        why = f"{target} is not a BabelQueue"
    elif "babelqueue.django.apps" in sys.modules:  # Django has been set up with our app.
        from babelqueue.django import get_app

        return get_app()
    else:
        why = "no app is named, and no Django project is loaded"
    pytest.fail(f"{why}; set babelqueue_app = MODULE:APP in pytest's settings", pytrace=False)
