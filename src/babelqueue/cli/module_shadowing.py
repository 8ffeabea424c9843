"""Recognises failures that come from a user's module with a standard module's name.

Many such modules do no harm, so only one that is involved in a failure is refused.
"""

import os
import sys
import traceback
from collections.abc import Iterator
from types import ModuleType

from babelqueue.exceptions import ConfigurationError


def refuse_if_hidden(name: str) -> None:
    """Raises if importing `name` gave Python's own module in place of the user's file."""
    if (path := _shadowing_file(name)) and not _is_in(
        path, getattr(sys.modules[name], "__file__", "")
    ):
        raise _shadowing_error(name, path)


def shadowing_error_for(error: BaseException) -> ConfigurationError | None:
    if os.getcwd() in sys.path:
        for name in _modules_involved(error):
            if path := _shadowing_file(name := name.partition(".")[0]):
                return _shadowing_error(name, path)
    return None


def _modules_involved(error: BaseException | None) -> Iterator[str]:
    while error:
        if isinstance(error, ImportError) and error.name:
            yield error.name
        elif isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
            yield error.obj.__name__
        yield from _imported_by_libraries(error)
        error = error.__context__


def _imported_by_libraries(error: BaseException) -> Iterator[str]:
    """The user's modules in the traceback that ran because a library asked for that name."""
    is_library_asking = False
    for frame, _ in traceback.walk_tb(error.__traceback__):
        name, file = frame.f_globals.get("__name__", ""), frame.f_code.co_filename
        is_own = file.startswith(os.getcwd() + os.sep) and "site-packages" not in file
        if is_own and is_library_asking and frame.f_code.co_name == "<module>":
            yield name
        is_library_asking = not is_own and not name.startswith("importlib")


def _shadowing_file(name: str) -> str | None:
    """The file or package in the working folder that has this standard module's name."""
    if name not in sys.stdlib_module_names:
        return None
    path = os.path.join(os.getcwd(), name)
    if os.path.isdir(path) and any(entry.endswith(".py") for entry in os.listdir(path)):
        return path
    return f"{path}.py" if os.path.isfile(f"{path}.py") else None


def _is_in(path: str, file: str | None) -> bool:
    return path in (file, os.path.dirname(file or ""))


def _shadowing_error(name: str, path: str) -> ConfigurationError:
    return ConfigurationError(
        f"{path} has the name of Python's own module {name!r}, and only one of the two can be "
        "imported; rename yours"
    )
