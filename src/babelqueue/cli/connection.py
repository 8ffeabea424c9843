"""Opens the broker for a command."""

from typing import TYPE_CHECKING, Any

import click

from babelqueue.cli.errors import with_remedy
from babelqueue.exceptions import TransportError

if TYPE_CHECKING:
    from babelqueue import BabelQueue


def connect(url: str, *, create: bool = False, **app_options: Any) -> "BabelQueue":
    """Without `create`, a mistyped path or schema is an error and not a new, empty queue.

    `app_options` are those of `BabelQueue`, such as `state` from `options.state_option`.
    """
    from babelqueue import BabelQueue
    from babelqueue.admin.queues import can_browse

    app = BabelQueue(url, **app_options)
    if can_browse(app):
        if app.storage.is_in_memory:
            raise click.UsageError("memory:// would lose its messages on exit; use sqlite:///FILE")
        if not create:
            with with_remedy(TransportError, "name the broker with --url"):
                app.storage.check_exists()
    return app
