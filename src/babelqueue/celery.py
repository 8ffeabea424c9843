"""Celery: share its broker, and run our handlers inside `celery worker`."""

import logging
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from babelqueue.app import BabelQueue
from babelqueue.exceptions import ConfigurationError, missing_extra
from babelqueue.worker.run_options import Queues

try:
    from celery import Celery, bootsteps
    from celery.platforms import EX_FAILURE
    from celery.worker import state
except ModuleNotFoundError as error:
    raise missing_extra(__name__, "celery", "celery") from error

log = logging.getLogger("babelqueue.celery")

_SHARED_SCHEMES = (
    "redis",
    "rediss",
    "redis+socket",
    "valkey",
    "valkeys",
    "valkey+socket",
    "amqp",
    "amqps",
    "pyamqp",
    "memory",
)
_INSTEAD = "make the app with BabelQueue(url), and pass it to install_worker"


def from_celery(celery_app: Celery, **options: Any) -> BabelQueue:
    """An app on Celery's broker. The options are those of `BabelQueue`."""
    app = BabelQueue(_broker_url(celery_app), **options)
    _refuse_task_queues(celery_app, app.queue)
    return app


def install_worker(
    celery_app: Celery, babel_app: BabelQueue | None = None, *, queue: Queues = None, **options: Any
) -> type:
    """Make `celery worker` also run `babel_app`, or else `from_celery(celery_app, **options)`."""
    if babel_app and options:
        raise ConfigurationError(f"give {min(options)!r} to the app, not to install_worker")
    app = babel_app or BabelQueue(_broker_url(celery_app), **options)
    _refuse_task_queues(celery_app, queue or app.queue)
    # Celery tells steps apart by name, so each installation needs its own.
    name = f"babelqueue.{len(celery_app.steps['worker'])}"
    members = {"name": name, "celery_app": celery_app, "app": app, "queues": queue}
    step = type("BabelQueueStep", (_WorkerStep,), members)
    celery_app.steps["worker"].add(step)
    return step


class _WorkerStep(bootsteps.StartStopStep):
    requires = ("celery.worker.components:Pool",)  # so that the pool forks before our threads run
    celery_app: Celery
    app: BabelQueue
    queues: Queues
    _thread: threading.Thread | None = None

    def start(self, worker: object) -> None:
        self._thread = threading.Thread(target=self._run, name="babelqueue-worker", daemon=True)
        self._thread.start()

    def close(self, worker: object) -> None:
        """Called as the shutdown begins, before Celery waits for its own tasks."""
        self.app.stop()

    def stop(self, worker: object) -> None:
        while self._thread and self._thread.is_alive():
            self.app.stop()  # again, in case the thread had not yet begun its run
            self._thread.join(0.1)

    def terminate(self, worker: object) -> None:
        self.app.stop()

    def _run(self) -> None:
        try:
            # Jobs can name queues too, and only by now have all been declared.
            _refuse_task_queues(self.celery_app, self.app.queues_to_consume(self.queues))
            self.app.run(self.queues, handle_signals=False)
        except Exception:
            # A worker that lived on would look healthy while its queue grew.
            log.exception("the BabelQueue worker failed, so the Celery worker stops too")
            state.should_stop = EX_FAILURE  # type: ignore[assignment]


def _broker_url(celery_app: Celery) -> str:
    url = celery_app.conf.broker_url
    if not url:
        raise ConfigurationError("the Celery app has no broker; set its broker_url first")
    if not isinstance(url, str) or ";" in url:
        raise ConfigurationError(f"Celery has a list of brokers; {_INSTEAD}")
    if celery_app.conf.broker_use_ssl:
        raise ConfigurationError(f"Celery's broker_use_ssl cannot be shared; {_INSTEAD}")
    scheme = url.partition("://")[0]
    if scheme not in _SHARED_SCHEMES:
        raise ConfigurationError(f"only Redis and RabbitMQ are shared with Celery; {_INSTEAD}")
    if "amqp" not in scheme:
        return url
    # Celery takes all after the first slash as the virtual host; AMQP URLs escape it.
    parts = urlsplit(url)
    path = "/" + quote(unquote(parts.path[1:]) or "/", safe="")
    netloc = parts.netloc or "localhost"
    return parts._replace(scheme=scheme.removeprefix("py"), netloc=netloc, path=path).geturl()


def _refuse_task_queues(celery_app: Celery, queues: Queues) -> None:
    conf = celery_app.conf
    theirs = [getattr(each, "name", each) for each in conf.task_queues or [conf.task_default_queue]]
    if isinstance(conf.task_routes, Mapping):
        for route in conf.task_routes.values():
            queue = route.get("queue") if isinstance(route, Mapping) else route
            theirs.append(getattr(queue, "name", queue))
    for name in [queues] if isinstance(queues, str) else queues or ():
        if name in theirs:
            raise ConfigurationError(
                f"Celery keeps its tasks in {name!r}, and neither side can read the other's "
                "messages; choose another queue"
            )
