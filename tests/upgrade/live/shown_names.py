"""Prints which of the names in a manual exist in this babelqueue: `shown_names.py FOLDER`.

A name counts if it is a word of the manual's code, and belongs to a module that the manual names.
"""

import inspect
import re
import sys
from importlib import import_module
from pathlib import Path

import click
import django
from django.conf import settings

import babelqueue
from babelqueue.cli import main

FOR_CONTRIBUTORS = "architecture.md"
ONLY_A_LOGGER = "babelqueue.worker"

folder = Path(sys.argv[1])
pages = [folder / "README.md", *folder.glob("docs/*.md")]
manual = "\n".join(page.read_text() for page in pages if page.name != FOR_CONTRIBUTORS)
code = "\n".join(re.findall(r"```.*?```|`[^`]+`", manual, re.S))
words = sorted(set(re.findall(r"\b[A-Za-z]\w*", code)))


def show(path, thing, depth):
    print(path)
    if not (getattr(thing, "__module__", None) or "").startswith("babelqueue"):
        return
    if inspect.isfunction(thing) or inspect.isclass(thing):
        try:
            parameters = inspect.signature(thing).parameters
        except ValueError:
            parameters = {}
        print(*[f"{path}({name}=)" for name in parameters if name in words])
    if inspect.isclass(thing) and depth:
        show_members(path, thing, depth - 1)


def show_members(path, thing, depth):
    for name in words:
        member = getattr(thing, name, None)
        if member is not None and not is_incidental(thing, name, member):
            show(f"{path}.{name}", member, depth)


def is_incidental(owner, name, member):
    """A module's own imports and submodules are no part of what it offers."""
    if not inspect.ismodule(owner):
        return False
    if hasattr(owner, "__all__"):
        return name not in owner.__all__
    return getattr(member, "__module__", None) != owner.__name__


def show_command(path, command):
    print(path, *[f"{path}/{name}" for each in command.params for name in each.opts if "-" in name])
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            show_command(f"{path}/{name}", command.get_command(context, name))


settings.configure(INSTALLED_APPS=["babelqueue.django", "babelqueue.django.outbox"])
django.setup()
paths = {*re.findall(r"\bbabelqueue(?:\.[a-z_]+)*", code), *(f"babelqueue.{it}" for it in words)}
for path in sorted(paths):
    is_shown = path in code or re.search(rf"import .*\b{path.rpartition('.')[2]}\b", code)
    parent = path.rpartition(".")[0]
    for name in {path, parent} - {"", ONLY_A_LOGGER} if is_shown else ():
        try:
            module = import_module(name)
        except ModuleNotFoundError:
            continue
        print(name)
        show_members(name, module, 1)
print(*[f"babelqueue.{name}" for name in babelqueue.__all__ if hasattr(babelqueue, name)])
show_command("babelqueue", main)
