"""The app's `lifespan`: a context manager, plain or async, around each run of a worker."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from typing import Any

from babelqueue.exceptions import ConfigurationError

Manager = AbstractContextManager[Any] | AbstractAsyncContextManager[Any]
Lifespan = Manager | Callable[..., Any]
"""A context manager, or a function that makes one from no argument or from the app."""

_ADVICE = "such as a function under @contextlib.contextmanager or @contextlib.asynccontextmanager"


def check_lifespan(lifespan: Lifespan | None) -> Lifespan | None:
    if not (lifespan is None or isinstance(lifespan, _MANAGERS) or callable(lifespan)):
        raise ConfigurationError(f"lifespan must be a context manager, {_ADVICE}")
    if inspect.iscoroutinefunction(lifespan):
        raise ConfigurationError(f"lifespan must yield, and so be a context manager, {_ADVICE}")
    return lifespan


def manager_of(lifespan: Lifespan | None, app: object) -> Manager:
    if lifespan is None:
        return nullcontext()
    if isinstance(lifespan, _MANAGERS):
        return lifespan
    if inspect.isgeneratorfunction(lifespan):
        lifespan = contextmanager(lifespan)
    elif inspect.isasyncgenfunction(lifespan):
        lifespan = asynccontextmanager(lifespan)
    parameters = list(inspect.signature(lifespan).parameters.values())
    first = parameters[0] if parameters else None
    takes_app = first and first.default is first.empty and first.kind < first.VAR_POSITIONAL
    manager = lifespan(app) if takes_app else lifespan()
    if not isinstance(manager, _MANAGERS):
        raise ConfigurationError(
            f"lifespan returned {type(manager).__name__}; it must be a context manager, {_ADVICE}"
        )
    return manager


@asynccontextmanager
async def entered(manager: Manager) -> AsyncIterator[Any]:
    if isinstance(manager, AbstractAsyncContextManager):
        async with manager as resources:
            yield resources
    else:
        with manager as resources:
            yield resources


_MANAGERS = (AbstractContextManager, AbstractAsyncContextManager)
