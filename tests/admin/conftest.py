import pytest

from babelqueue import BabelQueue, Reject


@pytest.fixture
def app():
    with BabelQueue("memory://", queue="orders") as app:
        yield app


@pytest.fixture
def redis_app(redis_url, queue):
    with BabelQueue(redis_url, queue=queue) as app:
        yield app


@pytest.fixture
def fail(app):
    """Dead-letters one message with each of the errors, and returns their ids."""

    @app.handler("urn:x")
    def reject(data):
        raise Reject(data["error"])

    def fail(*errors):
        ids = app.publish_many("urn:x", [{"error": error} for error in errors])
        app.run(max_messages=len(ids))
        return ids

    return fail
