import threading
from contextlib import ExitStack

import pytest

from babelqueue import BabelQueue
from tests.state.conftest import cluster, url_of  # noqa: F401

STORES = ["sqlite", "postgres", "redis", "cluster"]


class Site(ExitStack):
    """Apps that share one queue and one store, as the processes of one service do."""

    def __init__(self, url, queue):
        super().__init__()
        self.url, self.queue = url, queue

    def app(self, **options):
        options = {"queue": self.queue, "max_attempts": 3, "retry_backoff": 0} | options
        return self.enter_context(BabelQueue(options.pop("url", self.url), **options))

    def work(self, app, *queues, **options):
        """Runs a worker until the test ends. Returns a function that stops it sooner."""
        thread = threading.Thread(target=app.run, args=queues, kwargs=options, daemon=True)
        thread.start()

        def stop():
            app.stop()
            thread.join(30)
            assert not thread.is_alive()

        self.callback(stop)
        return stop

    def gate(self):
        """An event that is set at the latest when the test ends. Make it after `work`'s app."""
        gate = threading.Event()
        self.gates.append(gate)
        return gate

    def __enter__(self):
        self.gates = []
        return super().__enter__()

    def __exit__(self, *details):
        for gate in self.gates:
            gate.set()
        return super().__exit__(*details)


@pytest.fixture(autouse=True)
def no_stall_is_an_outage(patient_with_the_store):
    pass


@pytest.fixture(autouse=True)
def every_record_can_be_read(caplog):
    yield
    assert not [each for each in caplog.get_records("call") if "cannot be read" in each.message]


@pytest.fixture(params=STORES)
def site(request, url_of, queue):  # noqa: F811
    """On each kind of store."""
    with Site(url_of(request.param), queue) as site:
        yield site


@pytest.fixture
def local(url_of, queue):  # noqa: F811
    """For what does not depend on the store."""
    with Site(url_of("sqlite"), queue) as site:
        yield site


@pytest.fixture
def urn(queue):
    """Limits are kept by URN, and the servers are shared."""
    return f"urn:test:{queue}"
