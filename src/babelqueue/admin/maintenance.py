"""Retention and backups, on a broker whose storage is ours to look after."""

import os
from typing import Any

from babelqueue.app import BabelQueue
from babelqueue.exceptions import UnsupportedError
from babelqueue.transports.storage import Maintenance, Storage


def require_storage(app: BabelQueue, operation: str) -> Storage:
    if not app.transport.storage:
        broker = app.transport.traits.name
        raise UnsupportedError(
            f"{operation} is for a queue that is kept in a database, not {broker}"
        )
    return app.storage


def maintain(app: BabelQueue, *, dry_run: bool = False, **keep: Any) -> Maintenance:
    """Apply retention to every queue. `keep` is as for `Storage.maintain`."""
    return require_storage(app, "maintain").maintain(dry_run=dry_run, **keep)


def backup(app: BabelQueue, path: str) -> int:
    """Copy every queue to a new file, and return its size in bytes."""
    require_storage(app, "backup").backup(path)
    return os.path.getsize(path)
