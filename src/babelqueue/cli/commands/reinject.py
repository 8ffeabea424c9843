"""`babelqueue reinject`."""

from contextlib import closing

import click

from babelqueue.cli.options import json_option, queues_option, url_option
from babelqueue.cli.runner.logs import log_to_stderr

_TIME_TO_STOP = 60.0
"""Longer than a broker gets to confirm the last copies."""


@click.command()
@url_option
@queues_option
@json_option
def reinject(url: str, queues: tuple[str, ...], as_json: bool) -> None:
    """Return delayed messages to their queues when they are due.

    On Kafka it serves the retry tiers that the URL lists. On Redis it is needed only for queues
    that no Python worker consumes.

    \b
    Example:
      babelqueue reinject --url 'kafka://localhost:9092?retry_tiers_ms=5000,30000' --queue orders
    """
    from babelqueue.core.signals import stop_on_signals
    from babelqueue.transports.registry import reinjector_for

    log_to_stderr("json" if as_json else "text")
    reinjector = reinjector_for(url, queues)
    with stop_on_signals(reinjector.stop, _TIME_TO_STOP), closing(reinjector):
        reinjector.run()
