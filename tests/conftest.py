import signal
import uuid
from xmlrpc.client import ServerProxy

import pytest

from babelqueue.envelope.text import well_formed
from tests.quick import QuickRun, skip_server
from tests.servers.shared import SharedServers, url_of
from tests.servers.sqs import keep_off_aws

SERVERS = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip tests that need another process")


def pytest_configure(config):
    if config.getoption("quick"):
        config.pluginmanager.register(QuickRun())
    # A run in the background ignores Ctrl-C, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    keep_off_aws()
    if hasattr(config, "workerinput"):
        config.stash[SERVERS] = ServerProxy(config.workerinput["servers"])
    else:
        config.stash[SERVERS] = servers = SharedServers()
        config.add_cleanup(servers.close)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["servers"] = node.config.stash[SERVERS].serve()
    # A cancelled run unwinds as after Ctrl-C, which stops the servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    # One lone surrogate in a captured log would end the whole run under xdist.
    report.sections = [(title, well_formed(text)) for title, text in report.sections]
    return report


@pytest.fixture(scope="session", autouse=True)
def private_state_folder(tmp_path_factory):
    """Keeps workers, and the processes that tests start, out of the user's own state file."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def server_url(pytestconfig):
    """`server_url("redis")` is the URL of the server that the whole run shares."""
    if pytestconfig.getoption("quick"):
        return skip_server
    return lambda name: url_of(name, pytestconfig.stash[SERVERS])


@pytest.fixture(scope="session")
def redis_url(server_url):
    return server_url("redis")


@pytest.fixture
def queue():
    """A name that no other test uses, and that is legal on every broker."""
    return f"test-{uuid.uuid4().hex[:16]}"


@pytest.fixture
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr("babelqueue.worker.monitoring.records.BEAT_EVERY", 0.02)


@pytest.fixture
def patient_with_the_store(monkeypatch):
    """A worker takes a second or two of silence for an outage, and a busy machine stalls longer."""
    for name in (
        "state.thread.PATIENCE",
        "worker.pauses.FIRST_READ_TIMEOUT",
        "worker.monitoring.heartbeat.LAST_BEAT_TIMEOUT",
        "jobs.tracking.handle._LAST_READ",
    ):
        monkeypatch.setattr(f"babelqueue.{name}", 20)
