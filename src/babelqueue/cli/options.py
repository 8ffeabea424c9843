"""The options that commands share. A flag beats the environment, which beats the config file."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import click

from babelqueue.admin.text import UNITS
from babelqueue.cli import config_file
from babelqueue.cli.project import current_project

F = TypeVar("F", bound=Callable[..., Any])


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def count_option(
    *names: str, least: int = 1, metavar: str = "N", **settings: Any
) -> Callable[[F], F]:
    return click.option(
        *names, metavar=metavar, type=click.IntRange(least), show_default=True, **settings
    )


def duration_option(*names: str, **settings: Any) -> Callable[[F], F]:
    """An option such as 90, 10m or 2h, which the command receives as seconds."""
    return click.option(*names, metavar="TIME", type=_seconds, show_default=True, **settings)


def _seconds(text: str) -> float:
    if not (match := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([dhms]?)", text)):
        raise click.BadParameter(f"{text!r} is not a time such as 90, 1.5s, 10m, 2h or 7d")
    return float(match[1]) * UNITS[match[2] or "s"]


class _Setting(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        """A project's settings beat the environment, as they do in its app."""
        return None if current_project() else super().resolve_envvar_value(ctx)


def _setting(key: str, *names: str, **settings: Any) -> Callable[[F], F]:
    def default() -> str | list[str] | None:
        if project := current_project():
            return project.default_of(key, is_list=bool(settings.get("multiple")))
        value = config_file.load().get(key, fallback)
        return [value] if settings.get("multiple") and value is not None else value

    fallback = settings.pop("fallback", config_file.DEFAULTS[key])
    settings.setdefault("metavar", "NAME")
    variable = config_file.variable_for(key)
    return click.option(*names, cls=_Setting, envvar=variable, default=default, **settings)


url_option: Callable[[Any], Any] = _setting(
    "url",
    "--url",
    metavar="URL",
    help="The broker. Default: $BABELQUEUE_URL, the config file, or babelqueue.db here.",
)
queue_option: Callable[[Any], Any] = _setting(
    "queue", "--queue", help="Default: $BABELQUEUE_QUEUE, the config file, or 'default'."
)
queues_option: Callable[[Any], Any] = _setting(
    "queue",
    "--queue",
    "queues",
    multiple=True,
    help="Repeat for several. Default: $BABELQUEUE_QUEUE, the config file, or 'default'.",
)
any_queues_option: Callable[[Any], Any] = _setting(
    "queue",
    "--queue",
    "queues",
    multiple=True,
    fallback=None,
    help="Repeat for several. If none is set: all that are known, or else 'default'.",
)
dead_letter_queue_option: Callable[[Any], Any] = _setting(
    "dead_letter_queue", "--dead-letter-queue", help="If the app names its own."
)
state_option: Callable[[Any], Any] = _setting(
    "state_url",
    "--state",
    "state",
    metavar="URL",
    help="The state store. Default: $BABELQUEUE_STATE_URL, the config file, or the broker.",
)
outbox_option = partial(
    click.option,
    "--outbox",
    metavar="URL",
    envvar="BABELQUEUE_OUTBOX_URL",
    help="Relay the outbox in this database of yours. Default: $BABELQUEUE_OUTBOX_URL.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
one_queue: Callable[[Any], Any] = together(url_option, queue_option, json_option)
dry_run_option = click.option("--dry-run", is_flag=True, help="Only say what would happen.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
limit_option: Callable[[Any], Any] = count_option("--limit", least=0, default=20, help="0 is all.")
