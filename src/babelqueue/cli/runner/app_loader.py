"""Finds the app that `module:app` names."""

import os
import sys
import traceback
from importlib import import_module
from types import ModuleType

import click

from babelqueue import BabelQueue
from babelqueue.cli import module_shadowing


def load_app(target: str) -> BabelQueue:
    module_name, _, name = target.partition(":")
    if not all(module_name.split(".")) or not name.isidentifier():
        raise click.UsageError(
            f"{target!r} is not MODULE:APP; for the variable app in shop/jobs.py, use shop.jobs:app"
        )
    members = vars(_import(module_name))
    app = members.get(name)
    if not isinstance(app, BabelQueue):
        module_shadowing.refuse_if_hidden(module_name.partition(".")[0])
        apps = [f"{module_name}:{key}" for key, it in members.items() if isinstance(it, BabelQueue)]
        remedy = f"use {' or '.join(apps)}" if apps else f"add {name} = BabelQueue(...) to it"
        raise click.UsageError(f"{module_name} has no BabelQueue named {name!r}; {remedy}")
    return app


def _import(module_name: str) -> ModuleType:
    # Unlike `python -m`, a console script does not search the working folder.
    sys.path.insert(0, os.getcwd())
    try:
        return import_module(module_name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(
            f"{error.name}."
        ):
            raise click.UsageError(
                f"there is no module {module_name!r} in this folder or installed; "
                "write it as you would import it, without .py"
            ) from None
        raise click.ClickException(
            f"importing {module_name} failed{_location(error, module_name)}: "
            f"{type(error).__name__}: {error}"
        ) from None


def _location(error: Exception, module_name: str) -> str:
    """The innermost line of the user's own code. A SyntaxError's text names its own."""
    own_package = module_name.partition(".")[0]
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        path = frame.f_code.co_filename
        is_beside = path.startswith(os.path.join(os.getcwd(), package))
        is_standard = package in sys.stdlib_module_names and not is_beside
        library = is_standard or package == "babelqueue" or "site-packages" in path
        if package == own_package or not library:
            place = f" at {path}:{line}"
    return place
