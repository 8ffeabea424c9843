"""Wraps a handler in logic that is written once, for plain and async handlers alike.

The logic is a generator function of (data, meta, envelope). It yields `Run(data)` to call the
handler, or a function of no arguments that may block, which an async handler's wrapper runs in a
thread. Each result, or exception, comes back at the `yield`. What it returns is the result.
"""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any

from msgspec import Struct

from babelqueue.worker.routes import Handler, Route, is_async, is_unfinished


class Run(Struct, gc=False):
    data: dict[str, Any]


Steps = Generator[Run | Callable[[], Any], Any, Any]
Around = Callable[[dict[str, Any], dict[str, Any], dict[str, Any]], Steps]


def wrap_handler(handler: Handler, around: Around) -> Handler:
    route = Route(handler)

    def plain(data: Any, meta: Any = None, envelope: Any = None) -> Any:
        meta, envelope = _filled(data, meta, envelope)
        steps = around(data, meta, envelope)
        resume: Callable[[Any], Any] = steps.send
        result: Any = None
        while True:
            try:
                step = resume(result)
            except StopIteration as end:
                return end.value
            try:
                result = route.call(step.data, meta, envelope) if type(step) is Run else step()
                if result is not None and is_unfinished(result):
                    return _finish(route, steps, result, meta, envelope)
                resume = steps.send
            except BaseException as error:
                resume, result = steps.throw, error

    async def on_loop(data: Any, meta: Any = None, envelope: Any = None) -> Any:
        meta, envelope = _filled(data, meta, envelope)
        return await _finish(route, around(data, meta, envelope), None, meta, envelope)

    wrapper = on_loop if is_async(handler) or is_async(inspect.unwrap(handler)) else plain
    functools.update_wrapper(
        wrapper, handler, ("__module__", "__name__", "__qualname__", "__doc__"), ()
    )
    # The wrapper takes plain dicts, whatever the handler inside it is annotated with.
    delattr(wrapper, "__wrapped__")
    vars(wrapper).update(babelqueue_wrapper=wrapper, babelqueue_route=route)
    return wrapper


def _filled(data: Any, meta: Any, envelope: Any) -> tuple[Any, Any]:
    """For a wrapper that is called directly, as in a test."""
    meta = {} if meta is None else meta
    return meta, {"data": data, "meta": meta} if envelope is None else envelope


async def _finish(route: Route, steps: Steps, result: Any, meta: Any, envelope: Any) -> Any:
    import asyncio

    step: Any = None
    while True:
        resume: Callable[[Any], Any] = steps.send
        try:
            if type(step) is Run and route.is_async:
                result = route.call(step.data, meta, envelope)
            elif type(step) is Run:  # It may block, or run a loop of its own as async_to_sync does.
                result = await asyncio.to_thread(route.call, step.data, meta, envelope)
            elif step:
                result = await asyncio.to_thread(step)
            while result is not None and is_unfinished(result):
                result = await result
        except BaseException as error:
            resume, result = steps.throw, error
        try:
            step = resume(result)
        except StopIteration as end:
            return end.value
