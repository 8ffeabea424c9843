"""What the command prints: a line as each run ends, and a table at the end."""

from typing import NamedTuple

from chaos.run import Verdict

COLUMNS = [
    "faults",
    "accepted",
    "lost or altered",
    "healthy but dead",
    "repeated",
    "most by one fault on one worker",
    "published twice",
    "extra dead letters",
]


class Result(NamedTuple):
    title: str
    faults: int
    verdict: Verdict


def lines_of(result):
    verdict = result.verdict
    figures = ", ".join(f"{name} {value:,}" for name, value in verdict.figures.items())
    outcome = "FAILED" if verdict.problems else "passed"
    return "\n  ".join([f"{result.title}: {outcome} ({figures})", *verdict.problems])


def table_of(results, columns):
    """In Markdown. A setup's row judges all of its runs, and has the figures of its last."""
    heads = " | ".join(name[0].upper() + name[1:] for name in columns)
    lines = [f"| Setup | Result | {heads} |", "|---|---|" + "--:|" * len(columns)]
    for title in dict.fromkeys(result.title for result in results):
        runs = [result for result in results if result.title == title]
        failed = " and ".join(str(run.faults) for run in runs if run.verdict.problems)
        outcome = f"FAILED with {failed} faults" if failed else "passed"
        figures = runs[-1].verdict.figures
        cells = " | ".join(f"{figures[name]:,}" if name in figures else "" for name in columns)
        lines.append(f"| {title} | {outcome} | {cells} |")
    return "\n".join(lines)
