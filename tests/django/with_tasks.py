"""Tests that Django's own runner runs, with its tasks framework or with the backport."""

import os
from contextlib import suppress
from datetime import timedelta
from unittest import mock

from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.test import TransactionTestCase, override_settings
from django.utils import timezone
from shop import tasks

from babelqueue.django import get_app
from babelqueue.django.task_backend import BabelQueueBackend
from babelqueue.django.task_backend.framework import (
    InvalidTask,
    TaskResultDoesNotExist,
    signals,
    task_backends,
)
from babelqueue.exceptions import (
    HandlerTimeoutError,
    JobCancelled,
    ResultUnavailable,
    TransportError,
)
from babelqueue.gdpr import AesGcmCipher, EncryptedFields
from babelqueue.state.base import Key
from babelqueue.testing import ScheduleClock, adrain, drain, isolate


def on(url, **options):
    return override_settings(BABELQUEUE={"broker_url": url, **options})


def run_all():
    return drain(get_app(), raise_errors=False)


def refreshed(result):
    result.refresh()
    return result


class Tasks(TransactionTestCase):
    def setUp(self):
        self.enterContext(on("memory://"))
        self.backend = task_backends["default"]
        self.heard = []
        tasks.calls.clear()
        for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
            signal.connect(self.hear)
            self.addCleanup(signal.disconnect, self.hear)

    def hear(self, sender, task_result, **details):
        assert sender is BabelQueueBackend
        self.heard.append(task_result)

    def statuses(self):
        return [result.status for result in self.heard]

    def test_a_result_follows_its_task(self):
        result = tasks.add.enqueue(1, b=2)
        waiting = tasks.add.get_result(result.id)
        assert (waiting.status, waiting.args, waiting.kwargs) == ("READY", [1], {"b": 2})
        assert (waiting.task, waiting.attempts, waiting.started_at) == (tasks.add, 0, None)
        assert run_all() == 1
        assert (refreshed(result).status, result.return_value) == ("SUCCESSFUL", {"sum": 3})
        assert result.enqueued_at <= result.started_at == result.last_attempted_at
        assert abs(result.finished_at - timezone.now()) < timedelta(minutes=1)
        assert result.worker_ids[0].endswith(f":{os.getpid()}") and result.errors == []
        assert self.statuses() == ["READY", "RUNNING", "SUCCESSFUL"]
        assert {each.id for each in self.heard} == {result.id}
        assert self.heard[-1].return_value == {"sum": 3}

    def test_a_failure_is_final_and_leaves_a_dead_letter(self):
        result = tasks.fail.enqueue()
        with self.assertLogs(signals.logger, "ERROR") as logs:
            assert (run_all(), get_app().stats().dead) == (1, 1)
        assert "ValueError: no such order" in logs.output[0]
        (error,) = refreshed(result).errors
        assert (result.status, error.exception_class) == ("FAILED", ValueError)
        assert 'raise ValueError("no such order")' in error.traceback
        assert self.statuses() == ["READY", "RUNNING", "FAILED"]

    def test_retries_keep_each_error_and_finish_once(self):
        result = tasks.succeed_on.enqueue(3)
        drain(get_app(), raise_errors=False, max_messages=1)
        assert (refreshed(result).status, result.attempts) == ("READY", 1)
        run_all()
        assert refreshed(result).return_value == [result.id, "RUNNING"]
        assert (result.attempts, len(result.errors), result.backend) == (3, 2, "retrying")
        assert result.started_at < result.last_attempted_at
        assert self.statuses() == ["READY", *["RUNNING"] * 3, "SUCCESSFUL"]

    def test_a_snooze_is_neither_an_attempt_nor_an_error(self):
        result = tasks.snooze_once.enqueue()
        run_all()
        run_all()
        assert (refreshed(result).status, result.attempts, result.errors) == ("SUCCESSFUL", 1, [])
        assert tasks.calls == [1, 1]

    async def test_async_tasks_and_calls(self):
        result = await tasks.query.aenqueue()
        assert get_app().stats("slow").ready == 1
        await adrain(get_app())
        assert (await tasks.query.aget_result(result.id)).return_value == 7

    def test_a_timeout_fails_an_async_task(self):
        result = tasks.hang.enqueue()
        run_all()
        assert refreshed(result).errors[0].exception_class is HandlerTimeoutError
        assert self.statuses()[-1] == result.status == "FAILED"

    def test_priority_deferral_and_queues(self):
        later = tasks.add.using(run_after=timezone.now() + timedelta(hours=1), queue_name="spare")
        result = later.enqueue(0)
        assert get_app().stats("spare").delayed == 1
        assert later.get_result(result.id).task == later
        tasks.add.using(priority=-5).enqueue(1)
        tasks.add.using(run_after=timezone.now() - timedelta(hours=1)).enqueue(2)
        tasks.add.using(priority=100).enqueue(3)
        run_all()
        assert tasks.calls == [3, 2, 1, 0]

    def test_inside_atomic_nothing_happens_before_the_commit(self):
        with transaction.atomic():
            kept = tasks.add.enqueue(1)
            with suppress(KeyError), transaction.atomic():
                undone = tasks.add.enqueue(2)
                raise KeyError
            assert (self.heard, get_app().stats().ready) == ([], 0)
        assert [each.id for each in self.heard] == [refreshed(kept).id]
        self.assertRaises(TaskResultDoesNotExist, undone.refresh)
        run_all()
        assert tasks.calls == [1]

    def test_arguments_that_are_not_json_are_refused_before_anything_is_sent(self):
        self.assertRaises(TypeError, tasks.add.enqueue, object())
        assert get_app().stats().ready == 0

    def test_a_result_that_cannot_be_stored_is_reported_and_not_run_again(self):
        result = tasks.unstorable.enqueue()
        assert (run_all(), get_app().stats().dead) == (1, 0)
        assert [error.exception_class for error in refreshed(result).errors] == [ResultUnavailable]
        assert self.statuses()[-1] == result.status == "FAILED"

    def test_a_cancelled_task_has_failed(self):
        result = tasks.add.enqueue(1)
        get_app().job_handle(result.id).cancel()
        run_all()
        assert refreshed(result).errors[0].exception_class is JobCancelled
        assert (result.status, tasks.calls) == ("FAILED", [])

    def test_a_cancellation_is_the_last_error_whenever_it_comes(self):
        running, waiting = tasks.cancel_itself.enqueue(), tasks.succeed_on.enqueue(3)
        drain(get_app(), raise_errors=False, max_messages=2)
        get_app().job_handle(waiting.id).cancel()
        assert [error.exception_class for error in refreshed(running).errors] == [JobCancelled]
        errors = refreshed(waiting).errors
        assert [error.exception_class for error in errors] == [KeyError, JobCancelled]

    def test_an_id_that_is_no_tasks_has_no_result(self):
        for id in ("never seen", "", get_app().publish("urn:other", {}, track=True)):
            self.assertRaises(TaskResultDoesNotExist, self.backend.get_result, id)

    def test_a_message_can_only_call_a_known_task(self):
        with on("memory://", max_attempts=1):
            app = get_app()
            app.publish("urn:django:task:shop.tasks.not_a_task", {})
            app.publish("urn:django:task:shop.tasks.add", {"args": "12"})
            app.publish("urn:django:task:shop.tasks.add", {"args": [5], "backend": "immediate"})
            run_all()
            assert (tasks.calls, app.stats().dead) == ([5], 2)

    def test_a_receivers_error_fails_neither_the_enqueue_nor_the_task(self):
        def broken(**details):
            raise KeyError

        for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
            signal.connect(broken)
            self.addCleanup(signal.disconnect, broken)
        with self.assertLogs("django.dispatch"):
            result = tasks.add.enqueue(1)
            drain(get_app())
        assert refreshed(result).status == "SUCCESSFUL"

    def test_a_store_that_fails_uses_no_attempt_and_repeats_no_run(self):
        result, store = tasks.add.enqueue(1), get_app().features.state("this test")
        with mock.patch.object(store, "update", side_effect=TransportError("down")):
            run_all()
        assert (tasks.calls, get_app().stats().dead) == ([], 0)
        steps = iter([store.update, mock.Mock(side_effect=TransportError("down"))])
        with mock.patch.object(store, "update", lambda *a, **k: next(steps)(*a, **k)):
            run_all()
        assert (tasks.calls, refreshed(result).status) == ([1], "SUCCESSFUL")

    def test_a_schedule_can_name_a_task(self):
        get_app().schedule("sums", "urn:django:task:shop.tasks.add", {"args": [4]}, every=60)
        ScheduleClock(get_app()).advance(60)
        run_all()
        assert (tasks.calls, refreshed(self.heard[0]).status) == ([4], "SUCCESSFUL")

    def test_tasks_follow_an_isolated_app(self):
        with isolate(get_app()):
            result = tasks.add.enqueue(1)
            run_all()
            assert refreshed(result).status == "SUCCESSFUL"
        self.assertRaises(TaskResultDoesNotExist, result.refresh)

    def test_flags_follow_the_broker(self):
        def flags():
            it = self.backend
            return it.supports_priority, it.supports_defer, it.supports_get_result

        assert flags() == (True, True, True)
        with on("sqs://?fifo=1"):
            assert flags() == (False, False, False)
            self.assertRaises(InvalidTask, tasks.add.using, priority=1)
            self.assertRaisesRegex(NotImplementedError, "state=", self.backend.get_result, "id")
            assert "babelqueue.W001" in {each.id for each in checks.run_checks()}
        with on("memory://?like=sqs"):
            later = tasks.add.using(run_after=timezone.now() + timedelta(hours=1))
            self.assertRaisesRegex(InvalidTask, "at most 900 s", later.enqueue, 1)

    def test_without_a_store_tasks_still_run_and_count_attempts(self):
        with on("amqp://127.0.0.1:1"), isolate(get_app()):
            tasks.succeed_on.enqueue(9)
            assert run_all() == 3
        assert [each.attempts for each in self.heard] == [0, 1, 2, 3, 3]
        assert self.statuses()[-1] == "FAILED"

    def test_an_app_that_encrypts_stores_no_argument_or_traceback_in_the_clear(self):
        urn = "urn:django:task:shop.tasks.add"
        schema = {"properties": {"args": {"items": {"x-gdpr-sensitive": True}}}}
        fields = EncryptedFields({urn: schema}, AesGcmCipher(os.urandom(32)))
        with on("memory://", schemas=fields):
            result = tasks.add.enqueue(*fields.encrypted(urn, {"args": ["a secret"]})["args"])
            with self.assertLogs(level="ERROR") as logs:
                run_all()
            assert "concatenate" not in "".join(logs.output)
            keys = [Key(collection, result.id) for collection in ("task_call", "task_runs")]
            for record in get_app().features.state("this test").get(keys):
                assert b"secret" not in record.value and b"Traceback" not in record.value
            assert self.backend.get_result(result.id).args == ["a secret"]

    def test_checks_and_wrong_options(self):
        assert checks.run_checks() == []
        with on("memory://", subscribers={"slow": ["a", "b"]}):
            assert [each.id for each in checks.run_checks()] == ["babelqueue.E002"]
        with self.modify_settings(INSTALLED_APPS={"remove": "babelqueue.django"}):
            assert [each.id for each in self.backend.check()] == ["babelqueue.E001"]
        for options in ({"retries": 3}, {"max_attempts": 0}):
            with self.assertRaisesRegex(ImproperlyConfigured, next(iter(options))):
                BabelQueueBackend("wrong", {"OPTIONS": options})
