"""What a run found: results.json, the table, and how both compare with the known gaps."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from textwrap import indent
from typing import Any, Literal, NotRequired, TypedDict, get_args

import msgspec

import babelqueue
from conformance.manifest import OUR_SUITE, SuiteError, read_object
from conformance.schemas import violation

BINDINGS = ["redis", "amqp", "sqs", "kafka", "otel"]
Status = Literal["pass", "fail", "skip"]
STATUSES = get_args(Status)


class Outcome(TypedDict):
    status: Status
    reason: NotRequired[str]


Sections = dict[str, dict[str, Outcome]]
Gaps = set[tuple[str, str]]


class _Gap(msgspec.Struct):
    section: str
    case: str
    reason: str


class _GapsFile(msgspec.Struct):
    gaps: list[_Gap]


def read_gaps(path: Path) -> Gaps:
    try:
        listed = msgspec.convert(read_object(path), _GapsFile)
    except msgspec.ValidationError as error:
        raise SuiteError(f"{path} is not a list of gaps: {error}") from None
    return {(gap.section, gap.case) for gap in listed.gaps}


def document(suite_version: str, sections: Sections) -> dict[str, Any]:
    results = {
        "sdk": "babelqueue-python",
        "version": babelqueue.__version__,
        "conformance_version": suite_version,
        "generated_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "bindings": BINDINGS,
        "sections": sections,
    }
    if problem := violation(results, OUR_SUITE / "schema/results.schema.json"):
        raise SuiteError(f"the results break their schema: {problem}")
    return results


def table(sections: Sections) -> Iterator[str]:
    rows = {name: Counter(o["status"] for o in cases.values()) for name, cases in sections.items()}
    yield f"{'section':<24}" + "".join(f"{status:>6}" for status in STATUSES)
    for name, counts in [*rows.items(), ("total", sum(rows.values(), Counter()))]:
        yield f"{name:<24}" + "".join(f"{counts[status]:>6}" for status in STATUSES)
    for name, cases in sections.items():
        for reason in sorted({o["reason"] for o in cases.values() if o["status"] == "skip"}):
            yield f"skipped {name}: {reason}"


def unexpected(sections: Sections, gaps: Gaps) -> Iterator[str]:
    """Failures that are not listed as gaps, and listed gaps that pass."""
    for section, cases in sections.items():
        for id, outcome in cases.items():
            listed = (section, id) in gaps
            if outcome["status"] == "fail" and not listed:
                yield f"FAIL {section}: {id}\n{indent(outcome['reason'], '    ')}"
            elif outcome["status"] == "pass" and listed:
                yield f"FIXED {section}: {id} passes; remove it from the known gaps"
