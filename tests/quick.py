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
    "test_a_duplicate_outwaits_a_claim_without_using_attempts_or_spinning",
    "test_a_handler_that_outlasts_its_lease_runs_once",
    "test_a_lapsed_holder_changes_nothing",
    "test_a_limited_batch_of_tracked_jobs_finishes",
    "test_a_message_that_is_left_comes_back_when_its_lease_lapses",
    "test_a_message_whose_dead_letter_is_refused_is_kept_while_others_flow",
    "test_a_native_laravel_job_is_released_byte_for_byte_without_spinning",
    "test_a_paused_queue_waits_across_restarts_until_it_is_resumed",
    "test_a_producer_that_dies_leaves_nothing_for_ever",
    "test_a_rate_limit_holds_in_every_window_across_workers",
    "test_a_slow_handler_keeps_its_claim",
    "test_a_slow_send_keeps_its_lease_and_lets_others_write",
    "test_a_snooze_outlasts_its_worker",
    "test_a_worker_that_stops_while_its_dead_letter_is_refused_keeps_the_original",
    "test_a_worker_that_was_quicker_keeps_its_record",
    "test_a_written_payload_reads_back_unchanged",
    "test_an_abandoned_message_keeps_its_data_and_headers",
    "test_an_idle_worker_uses_almost_no_cpu",
    "test_backoff_grows_up_to_its_cap",
    "test_idle_queues_keep_their_heartbeats",
    "test_jobs_wait_out_an_outage_of_what_their_handler_needs",
    "test_lapses_add_up_survive_a_release_and_end_with_a_retry",
    "test_memory_does_not_grow_with_the_file",
    "test_odd_messages_come_back_whole_from_a_holder_that_vanished",
    "test_only_unsettled_messages_come_back_after_close",
    "test_pausing_gives_back_a_backlog_and_uses_no_attempt",
    "test_renewal_keeps_a_message_past_its_lease",
    "test_the_embedded_queue_does_what_the_model_does",
    "test_the_lease_is_renewed_inside_the_block",
)
"""Tests that start nothing, but wait or compute for seconds."""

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
