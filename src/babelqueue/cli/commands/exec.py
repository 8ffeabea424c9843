"""`babelqueue exec`."""

from typing import Any

import click

from babelqueue.cli import options


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
@options.url_option
@options.state_option
@options.queues_option
@options.dead_letter_queue_option
@options.duration_option("--timeout", help="Kill a program that runs for longer.")
@options.count_option("--max-attempts", default=10)
@options.duration_option(
    "--retry-backoff", help="A fixed wait between attempts. Default: about 1s, doubling."
)
@options.count_option("--concurrency", default=1)
@click.option("--empty-array-as-object", is_flag=True, help='Accept PHP\'s "data":[].')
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

    from babelqueue.cli.connection import connect
    from babelqueue.cli.runner.exec_handler import ExecHandler
    from babelqueue.cli.runner.logs import log_to_stderr
    from babelqueue.core.init_process import run_under_an_init

    if not shutil.which(command[0]):
        raise click.UsageError(f"{command[0]!r} is not a program; check its path and its mode")
    if timeout == 0:
        raise click.UsageError("--timeout must be above 0; leave it out for no limit")
    run_under_an_init()
    log_to_stderr("json" if as_json else "text")
    with connect(url, create=True, **app_options) as app:
        ExecHandler(app, command, timeout).serve(queues, burst)
