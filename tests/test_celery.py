import subprocess
import sys
from contextlib import contextmanager

import pytest
from celery import Celery
from celery.worker import state

from babelqueue import BabelQueue
from babelqueue.celery import _broker_url, from_celery, install_worker
from babelqueue.exceptions import ConfigurationError
from tests.support import wait_until

PROJECT = """
import time
from pathlib import Path
from celery import Celery
from babelqueue.celery import from_celery, install_worker

celery = Celery("shop", broker={url!r})
celery.conf.task_default_queue = "{queue}-tasks"
celery.conf.worker_enable_remote_control = False
app = from_celery(celery, queue={queue!r})
install_worker(celery, app, **{options!r})

@celery.task
def touch(name):
    Path(name).touch()

@app.handler("urn:a")
def hand_over(data):
    touch.delay("started")
    while not Path("go").exists():
        time.sleep(0.01)
"""


@pytest.fixture
def celery_worker(tmp_path, queue):
    @contextmanager
    def start(url, **options):
        (tmp_path / "shop.py").write_text(PROJECT.format(url=url, queue=queue, options=options))
        command = [sys.executable, "-m", "celery", "-A", "shop:celery", "worker", "-c", "1"]
        with (tmp_path / "log").open("w") as log:
            worker = subprocess.Popen(command, cwd=tmp_path, stdout=log, stderr=log)
        try:
            yield worker
        finally:
            (tmp_path / "go").touch()
            worker.terminate()
            worker.wait(30)
            print((tmp_path / "log").read_text())

    return start


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_celery_worker_runs_both_and_lets_a_handler_finish(
    celery_worker, server_url, broker, queue, tmp_path
):
    with BabelQueue(server_url(broker), queue=queue) as app:
        app.publish("urn:a", {})
        with celery_worker(server_url(broker)) as worker:
            wait_until((tmp_path / "started").exists, 50)
            worker.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                worker.wait(3)
            (tmp_path / "go").touch()
            assert worker.wait(30) == 0
        stats = app.stats()
    assert not any((stats.ready, stats.in_flight, stats.dead))


def test_the_celery_worker_exits_if_ours_cannot_run(celery_worker, redis_url, tmp_path):
    with celery_worker(redis_url, queue="not\nprintable") as worker:
        assert worker.wait(50) == 1
    assert "must be printable" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("path", ["", "/", "//", "/%2F"])
def test_celerys_spellings_of_the_default_virtual_host_work(server_url, queue, path):
    host = server_url("rabbitmq").split("/")[2]
    with from_celery(Celery(broker=f"pyamqp://{host}{path}"), queue=queue) as app:
        app.publish("urn:a", {})
        assert app.stats().ready == 1


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({}, "no broker"),
        ({"broker_url": "amqp://u:secret@localhost;amqp://localhost"}, "list of brokers"),
        ({"broker_url": "sqs://u:secret@"}, "only Redis and RabbitMQ"),
        ({"broker_url": "amqp://u:secret@localhost", "broker_use_ssl": True}, "broker_use_ssl"),
        ({"broker_url": "memory://", "task_default_queue": "default"}, "keeps its tasks"),
        ({"broker_url": "memory://", "task_queues": {"default": {}}}, "keeps its tasks"),
        ({"broker_url": "memory://", "task_routes": {"a.*": "default"}}, "keeps its tasks"),
        ({"broker_url": "memory://", "task_routes": {"a": {"queue": "default"}}}, "its tasks"),
    ],
)
@pytest.mark.parametrize("use", [from_celery, install_worker])
def test_what_cannot_be_shared_is_refused(settings, complaint, use):
    celery = Celery()
    celery.conf.update(settings)
    with pytest.raises(ConfigurationError, match=complaint) as caught:
        use(celery)
    assert "secret" not in str(caught.value)


def test_a_job_that_names_celerys_queue_stops_the_worker(monkeypatch, caplog):
    monkeypatch.setattr(state, "should_stop", None)
    with BabelQueue("memory://") as app:
        step = install_worker(Celery(), app)(None)
        app.register("urn:a", print, queue="celery")
        step.start(None)
        try:
            wait_until(lambda: state.should_stop)
        finally:
            step.stop(None)
    assert "keeps its tasks in 'celery'" in caplog.text


def test_options_beside_a_finished_app_are_refused():
    with pytest.raises(ConfigurationError, match="max_attempts"):
        install_worker(Celery(), BabelQueue("memory://"), max_attempts=5)


@pytest.mark.parametrize(
    ("celerys", "ours"),
    [
        ("rediss://h/1?ssl_cert_reqs=CERT_REQUIRED", "rediss://h/1?ssl_cert_reqs=CERT_REQUIRED"),
        ("amqps://u:p@h:5671//shop", "amqps://u:p@h:5671/%2Fshop"),
        ("pyamqp://", "amqp://localhost/%2F"),
    ],
)
def test_celerys_own_spellings_are_translated(celerys, ours):
    assert _broker_url(Celery(broker=celerys)) == ours
