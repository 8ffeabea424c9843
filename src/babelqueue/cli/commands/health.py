"""`babelqueue health`."""

from typing import Any

import click

from babelqueue.cli import options, output
from babelqueue.cli.connection import connect, queues_to_watch
from babelqueue.cli.errors import FAILURE, one_line
from babelqueue.exceptions import TransportError

_EXIT_STATUS = {"healthy": 0, "degraded": 3, "unhealthy": FAILURE}
_COLOURS = {"healthy": "green", "degraded": "yellow", "unhealthy": "red"}


@click.command()
@options.url_option
@options.state_option
@options.any_queues_option
@options.dead_letter_queue_option
@options.count_option("--max-ready", "ready", least=0, help="Default: 10,000.")
@options.duration_option("--max-age", "age", help="Of the oldest ready message. Default: 15m.")
@options.count_option("--max-dead", "dead", least=0, help="Default: 0.")
@options.json_option
def health(
    url: str,
    state: str | None,
    queues: tuple[str, ...],
    dead_letter_queue: str | None,
    as_json: bool,
    **limits: Any,
) -> None:
    """Say healthy (status 0), degraded (3) or unhealthy (1), and why.

    Degraded is past a limit, with a limit of yours that cannot be checked, with overdue delays,
    a stalled schedule or a stale worker. Unhealthy is a broker that does not answer, a queue that
    does not exist, or waiting messages whose workers have all gone. Pauses, and broker settings
    that can lose messages, are named and do not change the status.

    \b
    Example:
      babelqueue health --queue orders --max-ready 500 --max-age 5m --max-dead 10
    """
    from babelqueue.admin.health import PAUSED, HealthReport, Limits, check_health, worst_status

    try:
        with connect(url, state=state, dead_letter_queue=dead_letter_queue) as app:
            report = check_health(app, queues_to_watch(app, queues), Limits(**limits))
    except TransportError as error:
        report = HealthReport.unreachable(queues or ["default"], error)
    if as_json:
        by_queue = [
            {
                "queue": queue,
                "status": worst_status(findings),
                "problems": [one_line(why) for status, why in findings if status != "healthy"],
                "unchecked": [
                    it.reason for it in findings if it.status == "healthy" and it != PAUSED
                ],
                "paused": PAUSED in findings,
            }
            for queue, findings in report.findings.items()
        ]
        output.show_json({"status": report.status, "queues": by_queue, "risks": report.risks})
    else:
        rows: list[list[output.Cell]] = []
        for queue, findings in report.findings.items():
            status, why = worst_status(findings), "; ".join(one_line(it.reason) for it in findings)
            rows.append([(queue, "cyan"), (status, _COLOURS[status]), why])
        output.draw(output.table(["Queue", "Status", "Why"], rows, folding=["Why"]))
        output.warn_of(report.risks)
    raise click.exceptions.Exit(_EXIT_STATUS[report.status])
