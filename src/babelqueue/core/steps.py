"""Logic around a handler, written once for plain and async handlers alike.

The logic is a generator of steps. It yields `Run(data)` to call the handler, or a function of no
arguments that may block, which runs in a thread if the handler is async, or a `Wait`. Each result,
or exception, comes back at the `yield`. What the generator returns is the handler's result.
"""

import functools
from collections.abc import Awaitable, Callable, Generator
from typing import Any

from msgspec import Struct

from babelqueue.core.context import current_call
from babelqueue.core.routes import Route
from babelqueue.core.signatures import Handler, is_unfinished


class Run(Struct, gc=False):
    data: dict[str, Any]


class Wait(Struct, gc=False):
    """A step that has an async form of its own, and so needs no thread."""

    blocking: Callable[[], Any]
    on_loop: Callable[[], Awaitable[Any]]

    def __call__(self) -> Any:
        return self.blocking()


Steps = Generator[Run | Callable[[], Any], Any, Any]
Around = Callable[[dict[str, Any], dict[str, Any], dict[str, Any]], Steps]
"""Takes (data, meta, envelope)."""
Invoke = Callable[[dict[str, Any]], Any]


def run_steps(steps: Steps, invoke: Invoke) -> Any:
    """If a step gives an awaitable, this returns a coroutine that takes the remaining steps."""
    resume: Callable[[Any], Any] = steps.send
    result: Any = None
    while True:
        try:
            step = resume(result)
        except StopIteration as end:
            return end.value
        try:
            result = invoke(step.data) if type(step) is Run else step()
            if result is not None and is_unfinished(result):
                return run_steps_async(steps, invoke, result)
            resume = steps.send
        except BaseException as error:
            resume, result = steps.throw, error


async def run_steps_async(steps: Steps, invoke: Invoke, result: Any = None) -> Any:
    """`result` is that of the last step, if the generator has started."""
    step: Any = None
    while True:
        resume: Callable[[Any], Any] = steps.send
        try:
            if type(step) is Run:
                result = invoke(step.data)
            elif type(step) is Wait:
                result = step.on_loop()
            elif step:
                result = await in_thread(step)
            while result is not None and is_unfinished(result):
                result = await result
        except BaseException as error:
            resume, result = steps.throw, error
        try:
            step = resume(result)
        except StopIteration as end:
            return end.value


def wrap_handler(handler: Handler, around: Around) -> Handler:
    """A handler that takes the steps of `around`. It may also be called directly, as in a test."""
    route = Route(handler)

    def prepare(data: Any, meta: Any, envelope: Any) -> tuple[Steps, Invoke]:
        meta = {} if meta is None else meta
        envelope = {"data": data, "meta": meta} if envelope is None else envelope
        return around(data, meta, envelope), lambda data: call_route(route, data, meta, envelope)

    def plain(data: Any, meta: Any = None, envelope: Any = None) -> Any:
        return run_steps(*prepare(data, meta, envelope))

    async def on_loop(data: Any, meta: Any = None, envelope: Any = None) -> Any:
        steps, invoke = prepare(data, meta, envelope)
        invoke = functools.partial(in_thread, invoke) if route.may_block else invoke
        return await run_steps_async(steps, invoke)

    wrapper = on_loop if route.is_async or route.wraps_async else plain
    functools.update_wrapper(
        wrapper, handler, ("__module__", "__name__", "__qualname__", "__doc__"), ()
    )
    # The wrapper takes plain dicts, whatever the handler inside it is annotated with.
    delattr(wrapper, "__wrapped__")
    vars(wrapper).update(babelqueue_wrapper=wrapper, babelqueue_route=route)
    return wrapper


def call_route(route: Route, data: Any, meta: Any, envelope: Any) -> Any:
    """Call a route that is inside a wrapper, with the payload as the type that it asks for."""
    if route.decoder and isinstance(data, dict):
        call = current_call.get()
        data = call.decode(route, data) if call else route.decoder.decode(data, b"", False, {})
    return route.invoke(data, meta, envelope)


def in_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    from babelqueue.core import threads  # slow to import, and plain handlers never need it

    return threads.in_thread(threads.long_calls, function, *arguments)
