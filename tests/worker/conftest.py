import threading
from contextlib import contextmanager

import pytest

from babelqueue import BabelQueue


@pytest.fixture
def app():
    with BabelQueue("memory://", max_attempts=3, retry_backoff=0) as app:
        yield app


@pytest.fixture
def running():
    """`with running(app):` has a worker in another thread, which must stop cleanly."""

    @contextmanager
    def run(app, *args, **options):
        thread = threading.Thread(target=app.run, args=args, kwargs=options, daemon=True)
        thread.start()
        try:
            yield
        finally:
            app.stop()
            thread.join(30)
        assert not thread.is_alive()

    return run
