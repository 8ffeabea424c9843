"""These tests run on both the embedded queue and PostgreSQL."""

import pytest

from babelqueue import BabelQueue
from tests.support import QUICK_RETRIES


@pytest.fixture
def path(tmp_path):
    return tmp_path / "queue.db"


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, path, server_url, queue):
    """Of a new, empty database. It has an option already, so add others with `&`."""
    if request.param == "sqlite":
        return f"sqlite:///{path}?synchronous=full"
    return f"{server_url('postgres')}?schema={queue}"


@pytest.fixture
def app(url):
    with BabelQueue(url, **QUICK_RETRIES) as app:
        yield app
