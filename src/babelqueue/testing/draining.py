"""Runs an app's handlers in the test's own thread, one message at a time, without waiting."""

import asyncio
import contextvars
from collections.abc import Awaitable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from itertools import islice
from typing import Any

from babelqueue.app import BabelQueue
from babelqueue.core.context import Call, Skip
from babelqueue.core.messages import Action, Settlement
from babelqueue.core.threads import in_thread, long_calls
from babelqueue.core.validation import check_count
from babelqueue.exceptions import ConfigurationError, Retry, Snooze, seconds
from babelqueue.worker.dispatch import Dispatcher
from babelqueue.worker.event_loops import outcome_of, run_call
from babelqueue.worker.lifespan import Manager, entered, manager_of
from babelqueue.worker.run_options import Queues

_Begun = tuple[Dispatcher, Call | Settlement]


def drain(
    app: BabelQueue,
    queue: Queues = None,
    *,
    raise_errors: bool = True,
    max_messages: int | None = None,
    timeout: float = 1.0,
) -> int:
    """Handle messages until none is left, and return how many were delivered.

    A handler's error is raised once its message is settled. A broker counts as empty after
    `timeout` seconds of silence; the embedded queue needs no such wait.
    """
    if asyncio._get_running_loop():
        raise ConfigurationError("an event loop is running; use `await adrain(app)` there")
    runner = asyncio.Runner()

    def wait_for(awaitable: Awaitable[Any]) -> Any:
        result, error = runner.run(outcome_of(awaitable), context=contextvars.copy_context())
        if error is not None:
            raise error
        return result

    run = _Drain(app, queue, raise_errors, max_messages, timeout)
    with (
        closing(runner),
        _entered(manager_of(app.lifespan, app), runner) as resources,
        closing(run),
    ):
        run.provide(resources)
        for dispatcher, outcome in run.deliveries:
            if isinstance(outcome, Call):
                outcome = dispatcher.run(outcome, wait_for)
            run.settle(dispatcher, outcome)
    return run.count


async def adrain(
    app: BabelQueue,
    queue: Queues = None,
    *,
    raise_errors: bool = True,
    max_messages: int | None = None,
    timeout: float = 1.0,
) -> int:
    """`drain`, with async handlers on the running event loop."""
    task = asyncio.current_task()

    def is_cancelled() -> bool:
        return bool(task and task.cancelling())

    run = _Drain(app, queue, raise_errors, max_messages, timeout)
    async with entered(manager_of(app.lifespan, app)) as resources:
        with closing(run):
            run.provide(resources)
            for dispatcher, outcome in run.deliveries:
                if isinstance(outcome, Call):
                    outcome = await run_call(dispatcher, outcome, long_calls, is_cancelled)
                await in_thread(long_calls, run.settle, dispatcher, outcome)
    return run.count


@contextmanager
def _entered(lifespan: Manager, runner: asyncio.Runner) -> Iterator[Any]:
    if isinstance(lifespan, AbstractContextManager):
        with lifespan as resources:
            yield resources
        return
    loop = runner.get_loop()
    started, ending = loop.create_future(), asyncio.Event()

    async def hold() -> None:
        """One task enters and leaves it, as task groups require."""
        async with lifespan as resources:
            started.set_result(resources)
            await ending.wait()

    holder = loop.create_task(hold())
    loop.run_until_complete(asyncio.wait([started, holder], return_when=asyncio.FIRST_COMPLETED))
    try:
        yield started.result() if started.done() else holder.result()
    finally:
        ending.set()
        loop.run_until_complete(holder)


class _Drain:
    def __init__(
        self, app: BabelQueue, queues: Queues, raise_errors: bool, most: int | None, timeout: float
    ) -> None:
        names = app.queues_to_consume(queues)
        self._middlewares = app.middlewares
        self._dispatchers = {name: app.dispatcher(name, app.routes) for name in names}
        self._transport = app.transport
        self._raise_errors = raise_errors
        self._timeout = seconds("timeout", timeout)
        self.count = 0
        if most is not None:
            check_count("max_messages", most, least=0)
        self.deliveries: Iterator[_Begun] = islice(iter(self._next, None), most)

    def provide(self, resources: object) -> None:
        for dispatcher in self._dispatchers.values():
            dispatcher.policy.scope.resources = resources
            dispatcher.policy.scope.skips_waits = True

    def settle(self, dispatcher: Dispatcher, settlement: Settlement) -> None:
        session, error = dispatcher.session, settlement.cause
        if settlement.action is Action.RETRY and settlement.copy:
            settlement.copy.delay = 0.0
        # A released message would come straight back, so it stays held until the end.
        if settlement.action is not Action.RELEASE:
            session.add([settlement])
            dispatcher.announce(session.settle())
        session.renew()
        is_planned = isinstance(error, Snooze | Skip) or (
            isinstance(error, Retry) and settlement.action is Action.RETRY
        )
        # What is not an Exception, such as a test runner's own failure, is never swallowed.
        if error and ((self._raise_errors and not is_planned) or not isinstance(error, Exception)):
            raise error
        if session.refusal:
            raise session.refusal

    def close(self) -> None:
        for dispatcher in self._dispatchers.values():
            with closing(dispatcher.session):
                dispatcher.session.release_everything()
        self._middlewares.stop()

    def _next(self) -> _Begun | None:
        while not (found := self._reserve(0)):
            # One at a time, so that delayed messages run in the order in which they fall due.
            if not (ended := self._transport.end_next_delay(list(self._dispatchers))):
                return self._reserve(self._timeout) if ended is None else None
        return found

    def _reserve(self, wait: float) -> _Begun | None:
        for dispatcher in self._dispatchers.values():
            if delivery := dispatcher.session.reserve_one(wait):
                self.count += 1
                return dispatcher, dispatcher.begin(delivery)
        return None
