"""Loads the features that rest on the state store, so that an app without them pays nothing."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from babelqueue.core.forks import reset_after_fork
from babelqueue.core.messages import Outgoing
from babelqueue.core.middleware import CatchUp, Middleware
from babelqueue.core.routes import Routes
from babelqueue.core.validation import check_duration, check_id
from babelqueue.exceptions import BabelQueueError, ConfigurationError
from babelqueue.jobs.batches import HANDOVERS_IN
from babelqueue.jobs.tracking import FAILURES_IN
from babelqueue.publishing.options import PublishOptions
from babelqueue.publishing.publisher import Publisher
from babelqueue.state.base import StateStore

if TYPE_CHECKING:
    from babelqueue.jobs.features import Features
    from babelqueue.jobs.schedules.declaration import Schedule
    from babelqueue.jobs.schedules.scheduler import Scheduler
    from babelqueue.jobs.tracking.handle import JobHandle

log = logging.getLogger("babelqueue.jobs")


class FeatureLoader:
    def __init__(
        self,
        store: Callable[[], StateStore | None],
        publisher: Publisher,
        routes: Routes,
        schemas: Any,
        keep_results: float | timedelta,
    ) -> None:
        self.optional_state = store
        self.schedules: dict[str, Schedule] = {}
        self._publisher = publisher
        self._routes = routes
        self._schemas = schemas
        self._keep = check_duration("keep_results", keep_results)
        self._features: Features | None = None
        self._admission: Middleware | None = None
        self._has_warned = False
        self._renew_lock()
        reset_after_fork(self._renew_lock)
        publisher.require_state = self.require
        publisher.reviving = self._reviving
        publisher.middlewares.prepare_for = self._prepare_for

    def state(self, needed_by: str) -> StateStore:
        if (store := self.optional_state()) is None:
            raise ConfigurationError(
                f"{needed_by} needs a state store, and {self._publisher.transport.traits.name} "
                "cannot be one; give the app state= (or set BABELQUEUE_STATE_URL) with the URL of "
                "a Redis, PostgreSQL or SQLite database"
            )
        return store

    def require(self, needed_by: str) -> "Features":
        if self._features:
            return self._features
        from babelqueue.jobs.features import Features
        from babelqueue.jobs.store import JobStore

        with self._lock:
            if not self._features:
                cipher = self._schemas.cipher if self._schemas else None
                store = JobStore(self.state(needed_by), self._keep, cipher)
                features = Features(store, self._publisher, self._routes)
                self._publisher.middlewares.add(features)
                self._features = self._publisher.tracking = features
            return self._features

    def for_worker(self, needed_by: str) -> None:
        from babelqueue.jobs.admission import Admission

        store = self.require(needed_by).store
        with self._lock:
            if not self._admission:
                admission = Admission(store, self._publisher, self._routes, self._schemas)
                self._publisher.middlewares.add(admission)
                self._admission = admission

    def follow_store(self) -> None:
        """Load the features afresh, after the app has been given another store."""
        features, admission = self._features, self._admission
        self._features = self._admission = None
        for middleware in filter(None, (features, admission)):
            self._publisher.middlewares.remove(middleware)
        if features:
            self.require("a feature that this app has used")
        if admission:
            self.for_worker("a feature that this app has used")

    def scheduler(
        self, clock: Callable[[], float] | None = None, state: StateStore | None = None
    ) -> "Scheduler":
        from babelqueue.jobs.schedules.messages import define
        from babelqueue.jobs.schedules.scheduler import Scheduler

        store, publisher = self.require("a schedule").store, self._publisher
        definitions = [
            define(each, publisher, self._routes, self._schemas)
            for each in list(self.schedules.values())
        ]
        return Scheduler(definitions, store, publisher, clock, state)

    def scheduling(self, is_burst: bool) -> AbstractContextManager[CatchUp]:
        """Publishes the app's schedules for the length of a worker's run."""
        if not self.schedules:
            return nullcontext()
        from babelqueue.jobs.schedules.thread import scheduling

        return scheduling(self.scheduler(), is_burst)

    def recover_batches(self, queues: Sequence[str]) -> None:
        """For a worker of these queues, every few seconds."""
        if found := list(self.state("a batch").scan_all(*HANDOVERS_IN)):
            from babelqueue.jobs.batches.recovery import take_over

            take_over(self.require("a batch").store, self._publisher, found, queues)

    def job_handle(self, message_id: str, subscriber: str | None) -> "JobHandle[Any]":
        from babelqueue.jobs.tracking.handle import JobHandle

        features = self.require("job_handle")
        return JobHandle(check_id("a job's id", message_id), lambda: features, subscriber)

    def handles_for(
        self, urn: str, options: PublishOptions | None
    ) -> "Callable[[str], JobHandle[Any]]":
        """For messages that are published with these options. With None, for ids from anywhere."""
        from babelqueue.jobs.tracking.handle import JobHandle

        route = self._routes.get(urn)
        queue = (options or {}).get("queue") or self._publisher.queue_of(urn)
        tracking: Callable[[], Features] = partial(self.require, "track=True")
        if not (route and route.is_tracked):
            tracking = partial(_refuse, f"job {urn!r} has no status; give it track=True")
        elif queue in self._publisher.fan_out:
            advice = "use app.job_handle(id, subscriber=name)"
            tracking = partial(
                _refuse, f"each subscriber of {queue!r} has its own status; {advice}"
            )
        is_published = options is not None
        return lambda message_id: JobHandle(message_id, tracking, None, urn, is_published)

    def _prepare_for(self, extensions: Mapping[str, Any]) -> None:
        """Any producer may send members of a batch, debounced messages or a schedule's runs."""
        if self._admission or extensions.keys().isdisjoint(("batch", "debounce", "track")):
            return
        try:
            self.for_worker("a batch, debouncing or a schedule with overlap=False")
        except ConfigurationError as error:
            if not self._has_warned:
                log.error("messages run as ordinary ones, because %s", error)
            self._has_warned = True

    def _reviving(self, messages: Sequence[Outgoing]) -> Callable[[Sequence[Outgoing]], None]:
        if not self._has_failed_jobs():
            return lambda sent: None
        from babelqueue.jobs.tracking.publishing import reviving

        return reviving(self.require("a redrive").store, messages)

    def _has_failed_jobs(self) -> bool:
        store = self.optional_state()
        try:
            return store is not None and any(store.scan_all(*FAILURES_IN))
        except BabelQueueError:
            return False  # A worker revives each one when it runs it.

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()


def _refuse(why: str) -> NoReturn:
    raise ConfigurationError(why)
