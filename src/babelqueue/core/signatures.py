"""What a handler's signature asks for: which arguments, and whether it must be awaited."""

import dis
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter, Signature
from typing import Any, ParamSpecArgs

from msgspec import Struct

from babelqueue.exceptions import ConfigurationError

Handler = Callable[..., Any]

_NAMED = ("meta", "envelope")
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_PLAIN_RESULTS = {dict, list, str, int, float, bool}
WRAPS_ADVICE = "if it is a decorator's wrapper, put @functools.wraps(function) above it"


class Arguments(Struct, frozen=True):
    positional: int
    """How many of (data, meta, envelope) are passed in that order."""
    by_name: tuple[str, ...] = ()
    """Which of "meta" and "envelope" are passed as keywords."""


def arguments_of(handler: Handler) -> Arguments:
    if not callable(handler):
        raise ConfigurationError(f"a handler must be callable, not {type(handler).__name__}")
    name = name_of(handler)
    if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
        raise ConfigurationError(f"handler {name} has a `yield`, so calling it would run nothing")
    signature = _effective_signature(handler)
    hidden = _hidden_behind(handler, set()) if _is_variadic(signature) else {}
    if hidden and max(hidden.values()) < 3:
        raise ConfigurationError(
            f"handler {name} takes *args, which hides the arguments that "
            f"{name_of(next(iter(hidden)))} takes; {WRAPS_ADVICE}"
        )
    if arguments := _arguments_for(signature):
        return arguments
    raise ConfigurationError(
        f"handler {name} must take (data), (data, meta) or (data, meta, envelope)"
    )


def payload_annotation(handler: Handler) -> Any:
    """`Any` if there is none."""
    signature = _signature(innermost(handler), follow_wrapped=True)
    inner = _arguments_for(signature)
    if not inner or inner.positional > arguments_of(handler).positional:
        # Its decorator adds arguments, so the first one inside need not be the payload.
        signature = _effective_signature(handler)
    annotation = next(iter(signature.parameters.values())).annotation
    return (
        Any
        if annotation is Parameter.empty or isinstance(annotation, ParamSpecArgs)
        else annotation
    )


def is_async(handler: Handler) -> bool:
    return any(map(inspect.iscoroutinefunction, (handler, type(handler).__call__)))


def is_unfinished(result: object) -> bool:
    """Whether a handler's result must still be awaited."""
    if type(result) in _PLAIN_RESULTS:
        return False
    if inspect.isawaitable(result):
        return True
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise ConfigurationError("the handler returned a generator, whose code has not run")
    return False


def name_of(handler: Handler) -> str:
    return getattr(handler, "__qualname__", type(handler).__name__)


def describe(handler: Handler) -> str:
    """Its name and where it is defined, to tell two handlers of one name apart."""
    code = getattr(inspect.unwrap(handler), "__code__", None)
    return name_of(handler) + (f" ({code.co_filename}:{code.co_firstlineno})" if code else "")


def _arguments_for(signature: Signature) -> Arguments | None:
    parameters = list(signature.parameters.values())
    count = 0
    for parameter in parameters:
        if parameter.kind is Parameter.VAR_POSITIONAL:
            count = max(count, 3)
        is_wanted = not count or parameter.default is Parameter.empty
        if parameter.kind not in _POSITIONAL or not (
            is_wanted or (parameter.name,) == _NAMED[count - 1 : count]
        ):
            break
        count += 1
    by_name = tuple(
        each.name
        for position, each in enumerate(parameters)
        if each.name in _NAMED
        and (each.kind is Parameter.KEYWORD_ONLY or position >= count)
        and each.kind in (Parameter.KEYWORD_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    )
    try:
        signature.bind(*range(count), **dict.fromkeys(by_name))
    except TypeError:
        return None
    return Arguments(count, by_name) if 1 <= count <= 3 else None


def _hidden_behind(wrapper: Any, seen: set[int]) -> dict[Handler, int]:
    """The functions to which a decorator without `wraps` may pass its arguments, with their counts.

    Unless that is found at start-up, every message fails, or `meta` replaces a parameter's default.
    """
    wrapper = inspect.unwrap(wrapper)
    code = getattr(wrapper, "__code__", None) or getattr(wrapper.__call__, "__code__", None)
    if id(wrapper) in seen or not code or dis.opmap["CALL_FUNCTION_EX"] not in code.co_code[::2]:
        return {}  # It passes no *args on.
    seen.add(id(wrapper))
    held = list(getattr(wrapper, "__dict__", {}).values())
    for cell in getattr(wrapper, "__closure__", None) or ():
        with suppress(ValueError):  # the variable has no value yet
            held.append(cell.cell_contents)
    hidden: dict[Handler, int] = {}
    for function in [each for each in held if inspect.isfunction(each) or inspect.ismethod(each)]:
        signature = _effective_signature(function)
        if _is_variadic(signature):
            hidden |= _hidden_behind(function, seen)
        elif arguments := _arguments_for(signature):
            hidden[function] = arguments.positional
    return hidden


def _is_variadic(signature: Signature) -> bool:
    return any(each.kind is each.VAR_POSITIONAL for each in signature.parameters.values())


def _effective_signature(handler: Handler) -> Signature:
    """A decorator's (*args) says nothing, so there the function inside it decides."""
    outer = _signature(handler, follow_wrapped=False)
    return _signature(innermost(handler), follow_wrapped=True) if _is_variadic(outer) else outer


def innermost(handler: Handler) -> Handler:
    """asgiref's `async_to_sync` keeps its function in `awaitable`, and sets no `__wrapped__`."""
    if type(handler).__name__ == "AsyncToSync":
        return handler.awaitable  # type: ignore[attr-defined,no-any-return]
    return (
        handler.__wrapped__
        if inspect.ismethoddescriptor(handler) and hasattr(handler, "__wrapped__")
        else handler
    )


def _signature(handler: Handler, follow_wrapped: bool) -> Signature:
    options: dict[str, Any] = {"follow_wrapped": follow_wrapped}
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # By default it would evaluate every annotation, though only the payload's matters.
        options["annotation_format"] = Format.FORWARDREF
    if inspect.ismethoddescriptor(handler):
        # `inspect` takes any object with a `__get__`, such as asgiref's adapters, for a builtin.
        handler = handler.__call__
    return inspect.signature(handler, **options)
