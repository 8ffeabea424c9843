import pytest

from babelqueue import BabelQueue
from tests.support import QUICK_RETRIES


@pytest.fixture
def path(tmp_path):
    return tmp_path / "queue.db"


@pytest.fixture
def url(path):
    return f"sqlite:///{path}"


@pytest.fixture
def app(url):
    with BabelQueue(url, **QUICK_RETRIES) as app:
        yield app
