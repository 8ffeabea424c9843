"""`babelqueue setup`."""

import click

from babelqueue.cli import options, output
from babelqueue.cli.connection import connect


@click.command()
@options.url_option
@options.queues_option
@options.dead_letter_queue_option
@options.dry_run_option
@click.option("--sql", is_flag=True, help="PostgreSQL: only print the SQL, without connecting.")
@options.json_option
def setup(
    url: str,
    queues: tuple[str, ...],
    dead_letter_queue: str | None,
    dry_run: bool,
    sql: bool,
    as_json: bool,
) -> None:
    """Create what a queue needs on its broker. Safe to run again.

    It also warns of broker settings that can lose messages.

    \b
    Example:
      babelqueue setup --url 'kafka://localhost:9092?retry_tiers_ms=5000,30000' --queue orders
    """
    from babelqueue.admin.queues import setup, setup_script

    if sql:
        with connect(url, create=True) as app:
            script = setup_script(app)
        if as_json:
            output.show_json({"sql": script})
        else:
            click.echo(script, nl=False)
        return
    outcomes = []
    risks: list[str] = []
    for queue in queues:
        with connect(url, queue=queue, dead_letter_queue=dead_letter_queue, create=True) as app:
            resources = setup(app, queue, dry_run=dry_run)
            risks += app.transport.admin.risks()
        for it in resources:
            outcome = "exists" if it.existed else "would create" if dry_run else "created"
            outcomes.append({"queue": queue, "kind": it.kind, "name": it.name, "outcome": outcome})
            if not as_json:
                output.say(f"{outcome:<13}{it.kind} {it.name}")
        if not (resources or as_json):
            output.say(f"{queue} needs no set-up on {app.transport.traits.name}")
    if as_json:
        output.show_json(outcomes)
    output.warn_of(list(dict.fromkeys(risks)))
