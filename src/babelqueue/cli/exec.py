"""`babelqueue exec`."""

from typing import Any

import click

from babelqueue.cli import options


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
@options.url_option
@options.queues_option
@options.dead_letter_queue_option
@options.duration_option("--timeout", help="Kill a program that runs for longer.")
@click.option("--max-attempts", metavar="N", type=click.IntRange(1), default=3, show_default=True)
@options.duration_option("--retry-backoff", default="0", help="Between attempts.")
@click.option("--concurrency", metavar="N", type=click.IntRange(1), default=1, show_default=True)
@click.option("--burst", is_flag=True, help="Stop when the queues are empty.")
@click.option("--json", "as_json", is_flag=True, help="Log as JSON lines.")
def exec_(
    command: tuple[str, ...],
    url: str,
    queues: tuple[str, ...],
    timeout: float | None,
    burst: bool,
    as_json: bool,
    **app_options: Any,
) -> None:
    """Pipe each message's envelope to a program, with no shell.

    Status 0 acknowledges the message. Any other retries it, and the end of the program's output
    goes into the dead letter.

    \b
    Example:
      babelqueue exec --queue images --timeout 2m -- ./resize --quality 80
    """
    import shutil

    from babelqueue import BabelQueue
    from babelqueue.cli.brokers import open_transport
    from babelqueue.cli.logs import log_to_stderr
    from babelqueue.cli.programs import Program

    if not shutil.which(command[0]):
        raise click.UsageError(f"{command[0]!r} is not a program; check its path and its mode")
    if timeout == 0:
        raise click.UsageError("--timeout must be above 0; leave it out for no limit")
    app = BabelQueue(transport=open_transport(url, create=True), **app_options)
    log_to_stderr("json" if as_json else "text")
    with app:
        Program(app, command, timeout).serve(queues, burst)
