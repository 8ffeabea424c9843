"""`pytest --quick`: the tests that need no server, no download and no other process.

Nothing has to be marked. Servers and downloads are other programs, so a test is skipped at the
moment when it would start one.
"""

import os
import sys
import threading

import pytest

from tests.servers.base import LOOPBACK
from tests.servers.kafka import MockCluster

SLOW = (
    "test_a_handler_that_outlasts_its_lease_runs_once",
    "test_a_written_payload_reads_back_unchanged",
    "test_an_idle_worker_uses_almost_no_cpu",
    "test_backoff_grows_up_to_its_cap",
    "test_lapses_add_up_survive_a_release_and_end_with_a_retry",
    "test_memory_does_not_grow_with_the_file",
)
"""Tests that start nothing, but wait or compute for many seconds."""

_NO_PROCESS = "a quick run starts no process"
_PROCESS_EVENTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"}
_LOCAL_HOSTS = {LOOPBACK, "::1", "localhost"}


def skip_server(*_):
    pytest.skip("a quick run uses no server")


class QuickRun:
    def __init__(self):
        self._in_test = False
        self._refused_a_process = False
        # With CI set, a server that is not installed would fail its tests.
        os.environ.pop("CI", None)
        # This broker runs inside the test's own process.
        MockCluster.__init__ = skip_server
        sys.addaudithook(self._audit)

    def pytest_collection_modifyitems(self, items):
        for item in items:
            if item.originalname in SLOW:
                item.add_marker(pytest.mark.skip(reason="too slow for a quick run"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        self._in_test, self._refused_a_process = True, False
        try:
            return (yield)
        finally:
            self._in_test = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        try:
            return (yield)
        finally:
            # A worker catches whatever its handler raises, even the skip.
            if self._refused_a_process:
                pytest.skip(_NO_PROCESS)

    def _audit(self, event, arguments):
        if not self._in_test:
            return
        if event in _PROCESS_EVENTS:
            # Raised in another thread, a skip would never reach pytest.
            if threading.current_thread() is threading.main_thread():
                self._refused_a_process = True
                pytest.skip(_NO_PROCESS)
        elif event == "socket.connect":
            address = arguments[1]
            if isinstance(address, tuple) and address[0] not in _LOCAL_HOSTS:
                pytest.fail(f"a quick test must stay on this machine, but connects to {address[0]}")
