"""`@app.middleware`: a generator, plain or async, whose `yield` is the run of each handler."""

import inspect
from collections.abc import Callable
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from babelqueue.core.context import Call
from babelqueue.core.middleware import Middleware, Proceed
from babelqueue.core.routes import ReceiveRoute, UnknownUrnRoute
from babelqueue.core.steps import Steps, Wait
from babelqueue.exceptions import ConfigurationError
from babelqueue.jobs.current import CurrentJob

GeneratorFunction = Callable[[CurrentJob], Any]


class GeneratorMiddleware(Middleware):
    depth = 3
    """Inside our own, so that it sees only jobs that really start."""

    def __init__(self, function: GeneratorFunction) -> None:
        self.is_async = inspect.isasyncgenfunction(function)
        try:
            inspect.signature(function).bind(None)
            is_valid = self.is_async or inspect.isgeneratorfunction(function)
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise ConfigurationError(
                "middleware must take the job, and `yield` once, where the handler is to run"
            )
        self._manager: Any = (asynccontextmanager if self.is_async else contextmanager)(function)

    def handling(self, call: Call, data: dict[str, Any], proceed: Proceed) -> Steps:
        if isinstance(call.route, ReceiveRoute | UnknownUrnRoute):
            return proceed(data)
        steps = _around_async if self.is_async else _around
        return steps(self._manager(CurrentJob(call)), partial(proceed, data))


def _around(manager: Any, proceed: Callable[[], Steps]) -> Steps:
    with manager:
        return (yield from proceed())


def _around_async(manager: Any, proceed: Callable[[], Steps]) -> Steps:
    yield _on_loop(manager.__aenter__)
    try:
        result = yield from proceed()
    except GeneratorExit:
        raise  # The caller has gone, and can take no further step.
    except BaseException as error:
        if not (
            yield _on_loop(partial(manager.__aexit__, type(error), error, error.__traceback__))
        ):
            raise
        return None
    yield _on_loop(partial(manager.__aexit__, None, None, None))
    return result


def _on_loop(start: Callable[[], Any]) -> Wait:
    return Wait(start, start)
