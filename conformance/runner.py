"""Puts each case through the check for its section and sub-block."""

from collections.abc import Iterable, Mapping

from conformance.case import Case, Failed, Skipped
from conformance.checks import Check, checks
from conformance.live_redis import LiveRedis
from conformance.manifest import missing_binding
from conformance.results import Outcome, Sections


def run(cases: Iterable[Case], redis: LiveRedis) -> Sections:
    known = checks(redis)
    sections: Sections = {}
    for case in cases:
        sections.setdefault(case.section, {})[case.id] = _outcome(case, known.get(case.section, {}))
    return sections


def _outcome(case: Case, blocks: Mapping[str, Check]) -> Outcome:
    try:
        if broker := missing_binding(case.section):
            raise Skipped(f"this SDK has no binding for {broker}")
        if case.block not in blocks:
            raise Failed(f"the runner does not understand {case.section}/{case.block or 'cases'}")
        blocks[case.block](case)
        case.refuse_unread()
    except Skipped as skip:
        return {"status": "skip", "reason": str(skip)}
    except Failed as failure:
        return {"status": "fail", "reason": str(failure)}
    except Exception as error:  # One broken case must not hide the others.
        return {"status": "fail", "reason": f"{type(error).__name__}: {error}"}
    return {"status": "pass"}
