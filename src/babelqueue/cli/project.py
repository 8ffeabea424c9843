"""A framework's project, whose settings commands use in place of the environment and the file."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import click

if TYPE_CHECKING:
    from babelqueue import BabelQueue


class Project(NamedTuple):
    """Pass it to a command as click's `obj`."""

    app: "BabelQueue"
    options: Mapping[str, Any]
    """The arguments that the app was made with."""
    command: Sequence[str] | None
    """What starts this command again. None if a program has called it as a function."""

    def default_of(self, key: str, is_list: bool) -> str | list[str] | None:
        """For a key of the config file."""
        from babelqueue.core.urls import default_url

        if key == "queue":
            return self.app.queues_to_consume(None) if is_list else self.app.queue
        if key == "url":
            return self.options.get("broker_url") or default_url()
        return None  # `app_options` supplies the others.

    def app_options(self, url: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """The project's options, under those that a command was given."""
        options = dict(self.options)
        options.pop("broker_url", None)
        options.pop("lifespan", None)
        options.pop("outbox", None)
        if url != self.default_of("url", is_list=False):
            options.pop("transport", None)
        return options | {name: value for name, value in given.items() if value is not None}


def current_project() -> Project | None:
    context = click.get_current_context(silent=True)
    return context.find_object(Project) if context else None
