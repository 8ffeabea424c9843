"""Opens the broker for a command."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from babelqueue.cli import output
from babelqueue.cli.errors import one_line, with_remedy
from babelqueue.cli.project import current_project
from babelqueue.exceptions import TransportError

if TYPE_CHECKING:
    from babelqueue import BabelQueue
    from babelqueue.admin.queues import KnownQueue


def connect(
    url: str,
    *,
    create: bool = False,
    needs_state: str = "",
    may_be_down: bool = False,
    **app_options: Any,
) -> "BabelQueue":
    """Without `create`, a mistyped path or schema is an error and not a new, empty queue.

    `app_options` are those of `BabelQueue`, such as `state` from `options.state_option`.
    `needs_state` names what cannot be done without a state store. `may_be_down` is for a command
    that outlasts an outage.
    """
    from babelqueue import BabelQueue
    from babelqueue.transports.storage import NoQueueError

    if project := current_project():
        app_options = project.app_options(url, app_options)
    app = BabelQueue(url, **app_options)
    if app.transport.storage:
        if app.storage.is_in_memory:
            raise click.UsageError("memory:// would lose its messages on exit; use sqlite:///FILE")
        if not create:
            with with_remedy(TransportError, "name the broker with --url"):
                try:
                    app.storage.check_exists()
                except TransportError as error:
                    if isinstance(error, NoQueueError) or not may_be_down:
                        raise
                    output.note(f"Warning: {one_line(str(error))}")
    if needs_state and not app.features.optional_state():
        raise click.UsageError(
            f"{needs_state} needs the workers' state store, and {app.transport.traits.name} cannot "
            "be one; give its URL with --state or BABELQUEUE_STATE_URL"
        )
    if app_options.get("state") and not create:
        # A store that is away must not hide the broker. What needs the store will fail by itself.
        with suppress(TransportError):
            if not app.features.state("--state").exists():
                app.close()
                raise click.ClickException("the state store does not exist; check --state")
    return app


def queues_to_watch(app: "BabelQueue", queues: Sequence[str]) -> Sequence[str]:
    """A project's own queues are only a default, which must not hide the broker's others."""
    from babelqueue.admin.queues import existing_queues

    source = click.get_current_context().get_parameter_source("queues")
    if not current_project() or source is ParameterSource.COMMANDLINE:
        return queues
    return sorted({*queues, *(queue.name for queue in existing_queues(app))})


def note_unlisted_queues(app: "BabelQueue", known: Sequence["KnownQueue"]) -> None:
    """For a command that was given no queue, in case it could not find them all."""
    from babelqueue.admin.queues import may_be_others

    if may_be_others(app, known):
        output.note(
            f"{app.transport.traits.name} cannot list its queues, so there may be others; "
            "name them with --queue, or the workers' state store with --state"
        )
