"""`BabelQueue`: register handlers, publish messages and run a worker."""

import logging
import threading
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from msgspec import Struct
from msgspec.structs import asdict, replace

from babelqueue.core.backoff import BackoffFunction, BackoffOptions
from babelqueue.core.features import Feature
from babelqueue.core.forks import reset_after_fork
from babelqueue.core.hooks import EventName, Hook, middleware_for
from babelqueue.core.middleware import Chain
from babelqueue.core.routes import (
    Guarantee,
    HandlerOptions,
    ReceiveRoute,
    Routes,
    check_urn,
    is_at_most_once,
)
from babelqueue.core.signatures import Handler
from babelqueue.core.urls import default_url, without_secrets
from babelqueue.core.validation import check_duration, check_id, check_queue_name
from babelqueue.exceptions import ConfigurationError, TransportError, seconds
from babelqueue.jobs.job import AnyJob, Target
from babelqueue.jobs.loader import FeatureLoader
from babelqueue.jobs.router import Registry, function_of
from babelqueue.publishing.bulk import BulkPublish
from babelqueue.publishing.options import PublishOptions
from babelqueue.publishing.publisher import Destination, Publication, Publisher, Subscribers
from babelqueue.publishing.transaction import Transaction
from babelqueue.state.base import StateStore
from babelqueue.state.registry import configured_store, store_on
from babelqueue.transports.base import Transport
from babelqueue.transports.registry import transport_for
from babelqueue.transports.session import Session
from babelqueue.transports.storage import Storage
from babelqueue.worker.dispatch import Dispatcher
from babelqueue.worker.lifespan import Lifespan, check_lifespan, manager_of
from babelqueue.worker.pauses import paused_queues, set_paused
from babelqueue.worker.policy import Policy
from babelqueue.worker.queue_order import Order, check_order
from babelqueue.worker.receiving import Receiver, Receiving
from babelqueue.worker.run_options import Queues, RunOptions
from babelqueue.worker.settings import Settings
from babelqueue.worker.shutdown import EarlyStop

if TYPE_CHECKING:
    from babelqueue.jobs.batches.batch import Batch, BatchHandle
    from babelqueue.jobs.schedules.declaration import Schedule
    from babelqueue.jobs.tracking.handle import JobHandle
    from babelqueue.schema import Schema, SchemaProvider, Schemas
    from babelqueue.worker.worker import Worker

log = logging.getLogger("babelqueue.worker")

G = TypeVar("G", bound=Callable[[Any], Any])
K = TypeVar("K", bound=Hook)
Duration = float | timedelta


class Stats(Struct, frozen=True):
    """The size of a queue; None where a broker cannot tell."""

    ready: int | None
    delayed: int | None
    in_flight: int | None
    dead: int | None
    expired: int = 0
    oldest_age: float | None = None
    """Seconds for which the first of the ready messages has been ready."""
    overdue: int = 0
    """Delayed messages that are well past their time, because nothing has moved them back."""


class Health(Struct, frozen=True):
    live: bool
    """No pump is stuck. A slow handler or a broker outage leaves this true."""
    ready: bool
    """A worker is running, and reaches its broker."""


def _writer_on(publisher: Publisher, connection: object) -> Destination:
    from babelqueue.outbox.writer import ConnectionWriter

    return ConnectionWriter(publisher, connection)


class BabelQueue(Registry):
    """Thread-safe and fork-safe. Connects on first use."""

    def __init__(
        self,
        broker_url: str | None = None,
        *,
        transport: Transport | None = None,
        state: str | StateStore | None = None,
        lifespan: Lifespan | None = None,
        keep_results: Duration = timedelta(days=1),
        queue: str = "default",
        concurrency: int = 1,
        on_unknown_urn: str = "fail",
        max_attempts: int = 10,
        dead_letter: bool = True,
        dead_letter_queue: str | None = None,
        dead_letter_suffix: str | None = None,
        retry_backoff: Duration | BackoffFunction | None = None,
        retry_backoff_multiplier: float | None = None,
        retry_backoff_max: Duration | None = None,
        retry_jitter: str | None = None,
        unknown_urn_release_delay: Duration = 0.0,
        shutdown_timeout: Duration = 25.0,
        rate_limit: float | None = None,
        breaker_failures: int | None = None,
        breaker_pause: Duration = 30.0,
        subscribers: Subscribers | None = None,
        max_pending: int | None = None,
        outbox: str | None = None,
        schemas: "Mapping[str, Schema] | SchemaProvider | Schemas | None" = None,
        empty_array_as_object: bool = False,
    ) -> None:
        self._backoff_options = BackoffOptions(
            retry_backoff=retry_backoff,
            retry_backoff_multiplier=retry_backoff_multiplier,
            retry_backoff_max=retry_backoff_max,
            retry_jitter=retry_jitter,
        )
        self.routes = Routes(self._backoff_options)
        self.middlewares = Chain()
        self._settings = Settings(
            concurrency=concurrency,
            on_unknown_urn=on_unknown_urn,
            max_attempts=max_attempts,
            dead_letter=dead_letter,
            empty_array_as_object=empty_array_as_object,
            unknown_urn_release_delay=seconds(
                "unknown_urn_release_delay", unknown_urn_release_delay
            ),
            shutdown_timeout=seconds("shutdown_timeout", shutdown_timeout),
            rate_limit=rate_limit,
            breaker_failures=breaker_failures,
            breaker_pause=seconds("breaker_pause", breaker_pause),
        )
        self._schemas: Schemas | None = None
        if schemas is not None:
            from babelqueue import schema

            self._schemas = (
                schemas if isinstance(schemas, schema.Schemas) else schema.Schemas(schemas)
            )
            self.middlewares.add(self._schemas)
        url = default_url() if broker_url is None else broker_url
        self.transport = transport or transport_for(url)
        self.broker = transport.traits.name if transport else without_secrets(url)
        self.is_isolated = False
        """Whether a test has moved it off its own broker."""
        self.given_state = state
        self._state = configured_store(state)
        self.lifespan = check_lifespan(lifespan)
        self.queue = check_queue_name(queue)
        self._dead_letter_queue = dead_letter_queue
        self._dead_letter_suffix = dead_letter_suffix
        self.dead_letter_queue_of(queue)
        self.publisher = Publisher(
            self.transport, self.queue, self.middlewares, subscribers or {}, max_pending, _writer_on
        )
        self.publisher.queues = self.routes.queues
        self.features = FeatureLoader(
            self._store, self.publisher, self.routes, self._schemas, keep_results
        )
        if outbox is not None:
            from babelqueue.outbox.in_worker import RelayInWorker

            self.middlewares.add(RelayInWorker(self, outbox))
        self._early_stop = EarlyStop()
        self._forget_consumers()
        reset_after_fork(self._forget_consumers)

    def register(self, urn: str, fn: Handler, **options: Unpack[HandlerOptions]) -> None:
        urn = check_urn(urn)
        if self._schemas:
            self._schemas.compile(urn)
        if options.get("track") or options.get("limits"):
            self.features.for_worker("track=True" if options.get("track") else "limits")
        self.routes.add(urn, function_of(fn), options)

    def add_job(self, job: AnyJob) -> None:
        self.register(job.urn, job.function, **job.options)
        job.app = lambda: self

    def add_schedule(self, schedule: "Schedule") -> None:
        self.features.state(f"schedule {schedule.name!r}")
        is_running = any(worker.has_started for worker in list(self._workers))
        if is_running and schedule.name not in self.features.schedules:
            raise ConfigurationError(
                f"schedule {schedule.name!r} would not run, since the worker has started; declare "
                "it on import, or in the lifespan"
            )
        schedule.add_to(self.features.schedules)

    def middleware(self, function: G) -> G:
        """Decorate a generator, plain or async, that takes the job and yields to its handler."""
        from babelqueue.jobs.generators import GeneratorMiddleware

        middleware = GeneratorMiddleware(function)
        if middleware.is_async:
            self.routes.run_on_loop()
        self.middlewares.add(middleware)
        return function

    def on(self, event: EventName) -> Callable[[K], K]:
        """Decorate a function to be called with an `Event`. If it raises, that is only logged.

        A "publishing" hook gets the `NewMessage` instead, and its error fails the publish.
        """

        def decorate(hook: K) -> K:
            self.middlewares.add(middleware_for(event, hook))
            return hook

        return decorate

    def publish(self, urn: str, data: Any, **options: Unpack[PublishOptions]) -> str:
        """Return the message's id once the broker has it."""
        publication = Publication(self.publisher, urn, options)
        messages = publication.messages(data)
        return publication.destination.send(messages).get(0) or messages[0].summary.id

    def publish_with_headers(
        self,
        urn: str,
        data: Any,
        headers: Mapping[str, str],
        *,
        queue: str | None = None,
        trace_id: str | None = None,
        connection: object = None,
    ) -> str:
        return self.publish(
            urn, data, headers=headers, queue=queue, trace_id=trace_id, connection=connection
        )

    def publish_many(
        self, urn: str, payloads: Iterable[Any], **options: Unpack[PublishOptions]
    ) -> list[str]:
        """Stream `payloads` in confirmed batches. An error's `published` says how far it got."""
        publication = Publication(self.publisher, urn, options)
        return BulkPublish(publication, payloads).send_all(payloads)

    async def apublish(self, urn: str, data: Any, **options: Unpack[PublishOptions]) -> str:
        publication = Publication(self.publisher, urn, options)
        messages = publication.messages(data)
        duplicates = await publication.destination.send_async(messages)
        return duplicates.get(0) or messages[0].summary.id

    async def apublish_many(
        self,
        urn: str,
        payloads: Iterable[Any] | AsyncIterable[Any],
        **options: Unpack[PublishOptions],
    ) -> list[str]:
        publication = Publication(self.publisher, urn, options)
        return await BulkPublish(publication, payloads).send_all_async(payloads)

    def transaction(self, *, ack: bool = False) -> Transaction:
        """A block whose publishes commit together; with `ack`, with the handled message's ack."""
        return Transaction(self.publisher, ack)

    def job_handle(self, message_id: str, *, subscriber: str | None = None) -> "JobHandle[Any]":
        """For a tracked job's status, result and cancellation, from any process."""
        return self.features.job_handle(message_id, subscriber)

    def handles_for(
        self, urn: str, options: PublishOptions | None
    ) -> "Callable[[str], JobHandle[Any]]":
        return self.features.handles_for(urn, options)

    def batch(
        self,
        then: Target | None = None,
        data: Any = None,
        *,
        queue: str | None = None,
        ttl: Duration = timedelta(days=30),
    ) -> "Batch":
        """A block that adds members. `then` is published with `data` once they have all ended."""
        from babelqueue.jobs.batches.batch import Batch

        store = self.features.require("a batch").store
        return Batch(store, self.publisher, then, data, queue, check_duration("ttl", ttl))

    def batch_handle(self, batch_id: str) -> "BatchHandle":
        from babelqueue.jobs.batches.batch import BatchHandle

        store = self.features.require("a batch").store
        return BatchHandle(check_id("a batch's id", batch_id), store, self.publisher)

    def pause(self, queue: str | None = None) -> None:
        """Within two seconds no worker starts a job from it, until `resume`."""
        self._set_paused(queue, True)

    def resume(self, queue: str | None = None) -> None:
        self._set_paused(queue, False)

    def paused_queues(self) -> frozenset[str]:
        return paused_queues(self.features.state("pausing"))

    def receive(
        self,
        queue: str | None = None,
        *,
        timeout: Duration = 1.0,
        delivery: Guarantee = "at-least-once",
    ) -> Receiving:
        """`with app.receive() as message:` gives the next message, or None after `timeout`."""
        queue = self.queue if queue is None else check_queue_name(queue)
        with self._receivers_lock:
            if queue not in self._receivers:
                routes = Routes(self._backoff_options)
                routes.catch_all = ReceiveRoute(lambda data: None, backoff=routes.backoff)
                self._receivers[queue] = Receiver(self.dispatcher(queue, routes), self._store)
            receiver = self._receivers[queue]
        return Receiving(receiver, seconds("timeout", timeout), is_at_most_once(delivery))

    def consume(
        self,
        queue: Queues = None,
        *,
        max_messages: int | None = None,
        timeout: Duration | None = 1.0,
        burst: bool = False,
        concurrency: int | None = None,
        order: Order = None,
        handle_signals: bool = True,
    ) -> int:
        """Handle messages until stopped, and return how many were delivered.

        With `max_messages` or `burst`, also return once nothing has arrived for `timeout` seconds.
        With `timeout=None`, wait for all of `max_messages`.
        """
        options = RunOptions(queue, max_messages, timeout, burst, concurrency, order)
        with self._worker(options) as worker:
            needs_loop = any(route.is_async for route in self.routes.values())
            return worker.run(manager_of(self.lifespan, self), needs_loop, handle_signals)

    run = consume

    async def serve(
        self,
        queue: Queues = None,
        *,
        max_messages: int | None = None,
        timeout: Duration | None = 1.0,
        burst: bool = False,
        concurrency: int | None = None,
        order: Order = None,
        handle_signals: bool = False,
    ) -> int:
        """`consume`, on the running event loop. Cancelling it shuts the worker down gracefully."""
        options = RunOptions(queue, max_messages, timeout, burst, concurrency, order)
        with self._worker(options) as worker:
            return await worker.serve(manager_of(self.lifespan, self), handle_signals)

    def stop(self, *, is_blameless: bool = True) -> None:
        """Ask the running workers to finish their handlers and return. Safe from anywhere.

        If the process is killed after this, no message is blamed, unless `is_blameless` is False.
        """
        self._early_stop.request()
        for worker in list(self._workers):
            worker.stop(is_blameless)

    @property
    def shutdown_timeout(self) -> float:
        return self._settings.shutdown_timeout

    def health(self) -> Health:
        """Of this process's workers, for a liveness or readiness probe."""
        workers = [worker for worker in list(self._workers) if worker.has_started]
        pumps = [pump for worker in workers for pump in worker.pumps]
        live = all(pump.is_live() for pump in pumps)
        return Health(live, live and bool(workers) and all(pump.is_ready() for pump in pumps))

    def stats(self, queue: str | None = None) -> Stats:
        queue = self.queue if queue is None else check_queue_name(queue)
        counts = self.transport.admin.count(queue)
        try:
            dead = self.transport.admin.count(self.dead_letter_queue_of(queue)).ready
        except TransportError:
            if self._settings.dead_letter:
                raise
            dead = None  # an app that keeps no dead letters need not have a queue for them
        return Stats(**asdict(counts), dead=dead)

    @property
    def storage(self) -> Storage:
        """The messages, workers and upkeep of a queue that is kept in a database."""
        if self.transport.storage is None:
            raise self.transport.traits.unsupported(Feature.STORAGE, "storage")
        return self.transport.storage

    def dead_letter_queue_of(self, queue: str) -> str:
        if self._dead_letter_queue is not None:
            return check_queue_name(self._dead_letter_queue)
        return check_queue_name(self.transport.dead_letter_queue(queue, self._dead_letter_suffix))

    def queues_to_consume(self, queues: Queues) -> list[str]:
        """By default the app's own, and those that its handlers name."""
        names = [queues] if isinstance(queues, str) else queues
        default = self.queue, *self.routes.queues.values()
        return list(dict.fromkeys(map(check_queue_name, names or default)))

    def dispatcher(self, queue: str, routes: Routes) -> Dispatcher:
        """For code that handles a queue's messages without a worker."""
        session = Session(self.transport, check_queue_name(queue))
        return Dispatcher(self._policy(queue, routes), session, self.middlewares)

    def switch_to(self, transport: Transport) -> Callable[[], None]:
        """Make `transport` the broker, and its server the state store. The result undoes that."""
        if self._workers:
            raise ConfigurationError("the app's broker cannot be changed while its worker runs")
        move_back = partial(self._switch_to, self.transport, self.broker, self._state)
        self._switch_to(transport, transport.traits.name, None)
        return move_back

    def close(self) -> None:
        self._close_consumers()
        self.transport.close()
        if self._state:
            self._state.close()

    async def aclose(self) -> None:
        """`close` in a thread, since it waits for the broker."""
        from babelqueue.core.threads import in_thread, long_calls

        await in_thread(long_calls, self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def _close_consumers(self) -> None:
        with self._receivers_lock:
            while self._receivers:
                self._receivers.popitem()[1].close()
        self.middlewares.stop()

    def _switch_to(self, transport: Transport, broker: str, state: StateStore | None) -> None:
        self._close_consumers()
        self.transport, self.broker, self._state = transport, broker, state
        self.publisher.switch_to(transport)
        self.features.follow_store()

    def _set_paused(self, queue: str | None, is_paused: bool) -> None:
        queue = self.queue if queue is None else check_queue_name(queue)
        set_paused(self.features.state("pausing"), queue, is_paused)

    def _store(self) -> StateStore | None:
        if self._state is None and self.transport.backend:
            self._state = store_on(self.transport.backend)
        return self._state

    def _forget_consumers(self) -> None:
        self._workers: list[Worker] = []
        self._receivers: dict[str, Receiver] = {}
        self._receivers_lock = threading.Lock()

    @contextmanager
    def _worker(self, options: RunOptions) -> Iterator["Worker"]:
        from babelqueue.worker.worker import Worker  # A program that only publishes never loads it.

        settings = self._settings
        settings = replace(settings, concurrency=options.concurrency or settings.concurrency)
        names = self.queues_to_consume(options.queues)
        check_order(options.order, names)
        policies = [self._policy(name, self.routes) for name in names]
        if not (self.routes or self.routes.catch_all):
            if not self.features.schedules:
                raise ConfigurationError(
                    "the app has no handlers, so its worker could only fail messages; import the "
                    "modules that register them before you start it"
                )
            policies = []  # It only publishes its schedules.
        is_burst = options.burst or (options.is_finite and not policies)
        worker = Worker(
            self.transport,
            policies,
            settings,
            self.middlewares,
            self._store,
            options.max_messages,
            options.idle_timeout,
            options.order,
            alongside=partial(self.features.scheduling, is_burst),
            upkeep=partial(self.features.recover_batches, names),
        )
        log.info(
            "consuming %s from %s%s, %d at a time; handling %s",
            ", ".join(repr(policy.queue) for policy in policies) or "nothing",
            self.broker,
            f" in group {group!r}" if (group := self.transport.traits.group) else "",
            settings.concurrency,
            ", ".join(sorted(self.routes)) or ("*" if policies else "only schedules"),
        )
        workers = self._workers
        workers.append(worker)
        if self._early_stop.applies(is_only_run=len(workers) == 1):
            worker.stop()
        try:
            yield worker
        finally:
            workers.remove(worker)

    def _policy(self, queue: str, routes: Routes) -> Policy:
        dead_letter_queue = self.dead_letter_queue_of(queue)
        if dead_letter_queue == queue and self._settings.dead_letter:
            raise ConfigurationError(
                f"{queue!r} cannot be its own dead-letter queue: failures would loop for ever"
            )
        policy = Policy(queue, dead_letter_queue, routes, self._settings, self.transport.traits)
        policy.scope.app = self
        return policy
