"""Reads a suite's manifest, and the files that it includes, into cases."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformance.case import Case

OUR_SUITE = Path(__file__).parent / "suite"

_ABOUT_THE_SUITE = {"schema_version", "conformance_version", "description"}
_ABOUT_A_SECTION = {"description", "schema"}
_OTHER_BINDINGS = {"asb": "Azure Service Bus", "pulsar": "Pulsar", "artemis": "Artemis"}


class SuiteError(Exception):
    """A file that the run needs is missing or malformed."""


@dataclass(frozen=True)
class Suite:
    version: str
    cases: list[Case]


def load(folder: Path) -> Suite:
    path = folder / "manifest.json"
    manifest = read_object(path)
    version = manifest.get("conformance_version", "0.0.0")
    if not re.fullmatch(r"\d+\.\d+\.\d+", str(version)):
        raise SuiteError(f"{path}: conformance_version must look like 1.2.3, not {version!r}")
    cases = [
        case
        for name, section in manifest.items()
        if name not in _ABOUT_THE_SUITE
        for case in (_unbound_section if missing_binding(name) else _section)(folder, name, section)
    ]
    if all(missing_binding(case.section) for case in cases):
        raise SuiteError(f"{path} has no case for this SDK")
    (section, id), count = Counter((c.section, c.id) for c in cases).most_common(1)[0]
    if count > 1:
        raise SuiteError(f"section {section!r} has {count} cases called {id!r}")
    return Suite(version, cases)


def missing_binding(section: str) -> str | None:
    """The broker that the section is about, if this SDK has no binding for it."""
    return next(filter(None, map(_OTHER_BINDINGS.get, section.split("_"))), None)


def read_object(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise SuiteError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise SuiteError(f"{path} is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise SuiteError(f"{path} must hold a JSON object")
    return document


def _unbound_section(folder: Path, name: str, section: Any) -> list[Case]:
    """A section for a broker that we lack is only listed. If unreadable, it is one case."""
    try:
        return list(_section(folder, name, section))
    except SuiteError:
        return [Case(folder, name, "", name, {})]


def _section(folder: Path, name: str, section: Any) -> Iterator[Case]:
    match section:
        case list():
            section = {"cases": section}
        case {"include": str(file), **others} if not others:
            section = read_object(folder / file)
    if not isinstance(section, dict) or section.keys() <= _ABOUT_A_SECTION:
        raise SuiteError(f"section {name!r} must be an object with cases or sub-blocks")
    for key, block in section.items():
        if key in _ABOUT_A_SECTION:
            continue
        if key == "cases":
            for members in _named(block, name):
                yield Case(folder, name, "", members["name"], members, section.get("schema"))
        elif not isinstance(block, dict):
            raise SuiteError(f"{name}/{key} must be an object")
        elif "cases" in block:
            schema = block.get("schema", section.get("schema"))
            # Members beside `cases` are defaults for each of them.
            shared = {k: v for k, v in block.items() if k not in ("cases", *_ABOUT_A_SECTION)}
            for members in _named(block["cases"], f"{name}/{key}"):
                yield Case(folder, name, key, f"{key}/{members['name']}", shared | members, schema)
        else:
            yield Case(folder, name, key, key, block, section.get("schema"))


def _named(cases: Any, where: str) -> list[dict[str, Any]]:
    if not (isinstance(cases, list) and cases):
        raise SuiteError(f"the cases of {where} must be an array with at least one case")
    for position, case in enumerate(cases, 1):
        if not (isinstance(case, dict) and isinstance(case.get("name"), str)):
            raise SuiteError(f"case {position} of {where} must be an object with a name")
    return cases
