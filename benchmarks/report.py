"""Writes results into the manual: the main rows with their chart, and a page with every row."""

from pathlib import Path

from benchmarks import chart, table
from benchmarks.results import Results, times_better
from benchmarks.rows import AREAS

START, END = "<!-- figures -->\n", "<!-- end of figures -->\n"
SUMMARY, EVERY_ROW, CHART = "performance.md", "evidence/benchmarks.md", "images/performance.svg"

MAIN_ROWS = {
    "redis consume, once started vs Celery": "Redis: handle jobs",
    "redis consume, once started vs Taskiq": "Redis: handle jobs",
    "redis consume vs babelqueue": "Redis: handle jobs",
    "redis tracked consume vs BullMQ": "Redis: handle jobs, keeping each result",
    "redis consume, 50 ms of waiting at concurrency 200 vs Dramatiq": "Redis: jobs that wait 50 ms",
    "redis publish vs Taskiq": "Redis: publish one at a time",
    "postgres consume, once started vs PgQueuer": "PostgreSQL: handle jobs",
    "postgres publish vs PgQueuer": "PostgreSQL: publish one at a time",
    "sqlite consume vs Huey": "SQLite: handle jobs",
    "rabbitmq consume vs Dramatiq": "RabbitMQ: handle jobs",
    "rabbitmq publish vs Dramatiq": "RabbitMQ: publish one at a time",
    "kafka consume vs babelqueue": "Kafka: handle jobs",
}
"""How each one's title starts, and its name in the summary."""


def write(results: Results, docs: Path) -> None:
    """Raises `KeyError` with the title of a row that has not been measured."""
    tables = []
    for area, rows in AREAS.items():
        lines = [table.line(row, results.rows[row.title]) for row in rows]
        tables += [f"### {area}", "\n".join([table.HEADER, *lines])]
    lines, ratios = [table.SUMMARY_HEADER], {}
    for start, name in MAIN_ROWS.items():
        row = next(row for rows in AREAS.values() for row in rows if row.title.startswith(start))
        lines.append(table.summary_line(name, row, results.rows[row.title]))
        ratios[f"{name}, beside {row.against}"] = times_better(row, results.rows[row.title])
    rounds = " or ".join(sorted({str(result["rounds"]) for result in results.rows.values()}))
    machine = f"Measured on {results.machine}. Each figure is the median of {rounds} rounds."
    _replace_figures(docs / SUMMARY, ["\n".join(lines), f"![{chart.TITLE}]({CHART})"])
    _replace_figures(docs / EVERY_ROW, [machine, *tables])
    (docs / CHART).write_text(chart.draw(ratios))


def _replace_figures(page: Path, paragraphs: list[str]) -> None:
    before, rest = page.read_text().split(START)
    _, after = rest.split(END)
    figures = "\n\n".join(paragraphs)
    page.write_text(f"{before}{START}\n{figures}\n\n{END}{after}")
