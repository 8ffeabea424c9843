"""Results as lines of a Markdown table."""

from benchmarks.measuring import Row
from benchmarks.results import Result, times_better

HEADER = """\
| Benchmark | Ours | Beside | Theirs | Times better | CPU µs a message | Target |
|---|--:|---|--:|--:|--:|---|"""
SUMMARY_HEADER = """\
| Work | Ours, a second | Beside | Theirs, a second | Times faster |
|---|--:|---|--:|--:|"""


def line(row: Row, result: Result) -> str:
    if "error" in result:
        cells = ["**failed**", row.against, "", "", "", ""]
    else:
        sides = [result[side] for side in ("ours", "peer") if side in result]
        ours, *theirs = (figure(side["value"]) + row.unit for side in sides)
        cpu = " / ".join(figure(side["cpu"]) for side in sides if "cpu" in result["ours"])
        ratio = figure(times_better(row, result)) if row.peer else ""
        cells = [ours, row.against, "".join(theirs), ratio, cpu, _verdict(row, result)]
    return f"| {' | '.join([row.name, *cells])} |"


def summary_line(name: str, row: Row, result: Result) -> str:
    ours, theirs = (figure(result[side]["value"]) for side in ("ours", "peer"))
    return f"| {name} | {ours} | {row.against} | {theirs} | {figure(times_better(row, result))} |"


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _verdict(row: Row, result: Result) -> str:
    if row.target is None:
        return ""
    if row.peer:
        goal, met = f"{row.target:.2g} times", times_better(row, result) >= row.target
    else:
        goal, met = f"at most {row.target:g}{row.unit}", result["ours"]["value"] <= row.target
    return f"{goal}: {'met' if met else '**missed**'}"
