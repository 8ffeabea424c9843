import threading
from contextlib import ExitStack

import psycopg
import pytest

from babelqueue import BabelQueue
from tests.support import QUICK_RETRIES


@pytest.fixture
def server(server_url):
    return server_url("postgres")


@pytest.fixture
def schema(queue):
    return queue.replace("-", "_")


@pytest.fixture
def url(server, schema):
    """In a schema of this test's own, whose name its connections carry too."""
    return f"{server}?schema={schema}&application_name={schema}"


@pytest.fixture
def admin(server):
    with psycopg.connect(server, autocommit=True) as connection:
        yield connection


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def open_app(cleanup):
    return lambda url, **options: cleanup.enter_context(BabelQueue(url, **QUICK_RETRIES | options))


@pytest.fixture
def app(open_app, url):
    return open_app(url)


@pytest.fixture
def start_worker(open_app, cleanup):
    """Runs a worker until the test ends, and returns the list of each `n` that it has handled."""

    def start(url, queues=None, before=lambda app, data: None, **options):
        app, handled = open_app(url, **options), []

        @app.handler("urn:x")
        def handle(data):
            before(app, data)
            handled.append(data["n"])

        worker = threading.Thread(target=app.run, args=[queues], daemon=True)
        worker.start()
        cleanup.callback(worker.join, 30)
        cleanup.callback(app.stop)
        return handled

    return start


@pytest.fixture
def backends(admin, schema):
    """The process id and last statement of each connection that was made with `url`."""
    query = "SELECT pid, query FROM pg_stat_activity WHERE application_name = %s"
    return lambda: dict(admin.execute(query, [schema]).fetchall())
