import json
import shutil
import socket

import pytest
from click.testing import CliRunner

from conformance.command import main
from conformance.manifest import OUR_SUITE
from conformance.schemas import violation

PASSING = {"name": "good", "body": "hello", "valid": False}
FAILING = {"name": "bad", "body": "hello", "valid": True}
ON_REDIS = {"redis": {"payload_identity": {"body": "hello"}}}
EXPECTATIONS = ("expected_attempts", "expected_effects", "valid")
PROJECTIONS = ("headers", "message_attributes", "expected_key")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command on a suite in `tmp_path`. `.outcomes` is by section and case."""
    monkeypatch.delenv("BQ_REQUIRE_REDIS", raising=False)
    monkeypatch.delenv("BQ_REDIS_URL", raising=False)

    def run(manifest=None, *arguments, gaps=()):
        if manifest is not None:
            (tmp_path / "manifest.json").write_text(json.dumps(manifest))
        listed = [{"section": "cases", "case": name, "reason": "not yet"} for name in gaps]
        (tmp_path / "gaps.json").write_text(json.dumps({"gaps": listed}))
        out = tmp_path / "results.json"
        options = ["--suite", tmp_path, "--out", out, "--gaps", tmp_path / "gaps.json", *arguments]
        done = CliRunner().invoke(main, list(map(str, options)), catch_exceptions=False)
        if out.exists():
            done.results = json.loads(out.read_text())
            sections = done.results["sections"]
            done.outcomes = {(s, id): o for s in sections for id, o in sections[s].items()}
        return done

    return run


@pytest.fixture
def unreachable_redis():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"redis://127.0.0.1:{unheard.getsockname()[1]}"


def spoil(case):
    """Make one expected value wrong, and say whether the case had one."""
    if "steps" in case:
        return any(map(spoil, reversed(case["steps"])))
    if expected := case.get("expect") or case.get("keys"):
        name = next(iter(expected))
        expected[name] = "spoilt" if isinstance(expected[name], dict) else [expected[name]]
        return True
    for name in case.keys() & EXPECTATIONS:
        case[name] = not case[name] if name == "valid" else case[name] + 1
        return True
    return False


def spoil_one_in_each_block(section):
    blocks = {"": section} | {f"{k}/": v for k, v in section.items() if isinstance(v, dict)}
    for prefix, block in blocks.items():
        if "cases" not in block and (stated := block.keys() & PROJECTIONS):
            block[stated.pop()] = "spoilt"
            yield prefix.rstrip("/")
        elif case := next(filter(spoil, block.get("cases", ())), None):
            yield prefix + case["name"]


def test_exactly_the_spoilt_cases_of_our_suite_fail(run, tmp_path, redis_url):
    shutil.copytree(OUR_SUITE, tmp_path, dirs_exist_ok=True)
    spoilt = set()
    for file in (tmp_path / "sections").iterdir():
        section = json.loads(file.read_text())
        spoilt |= {(file.stem, id) for id in spoil_one_in_each_block(section)}
        file.write_text(json.dumps(section))

    done = run(None, "--redis", redis_url)

    assert {section for section, _ in spoilt} == done.results["sections"].keys()
    assert {case for case, o in done.outcomes.items() if o["status"] != "pass"} == spoilt
    assert all(" differs\n" in done.outcomes[case]["reason"] for case in spoilt)
    assert done.exit_code == 1


def test_a_failure_shows_the_expected_and_the_actual_value(run):
    done = run({"cases": [PASSING, FAILING]})
    assert (
        "FAIL cases: bad\n    valid differs\n    expected true\n      actual false" in done.output
    )
    assert done.output.splitlines()[-1].split() == ["total", "1", "1", "0"]


def test_results_name_the_suites_version(run):
    assert run({"cases": [PASSING]}).results["conformance_version"] == "0.0.0"
    done = run({"conformance_version": "1.2.3", "cases": [PASSING]})
    assert done.results["conformance_version"] == "1.2.3"
    assert done.results["sections"] == {"cases": {"good": {"status": "pass"}}}


def test_sections_with_no_binding_are_listed_as_skipped(run):
    done = run({"cases": [PASSING], "pulsar": {"a": {"cases": [FAILING]}}, "delay_asb": 7})
    pulsar, asb = (f"this SDK has no binding for {it}" for it in ("Pulsar", "Azure Service Bus"))
    assert done.outcomes == {
        ("cases", "good"): {"status": "pass"},
        ("pulsar", "a/bad"): {"status": "skip", "reason": pulsar},
        ("delay_asb", "delay_asb"): {"status": "skip", "reason": asb},
    }
    assert done.output.endswith(f"skipped pulsar: {pulsar}\nskipped delay_asb: {asb}\n")
    assert done.exit_code == 0


def test_the_results_schema_wants_a_reason_for_a_skip(run):
    results = run({"cases": [PASSING]}).results
    results["sections"]["cases"]["good"]["status"] = "skip"
    assert "reason" in violation(results, OUR_SUITE / "schema/results.schema.json")


@pytest.mark.parametrize(
    ("gaps", "status"), [((), 1), (("bad",), 0), (("bad", "good"), 1), (("bad", "elsewhere"), 0)]
)
def test_only_a_listed_gap_may_fail_and_it_must(run, gaps, status):
    assert run({"cases": [PASSING, FAILING]}, gaps=gaps).exit_code == status


@pytest.mark.parametrize(
    ("manifest", "why"),
    [
        ({"teleport": {"cases": [PASSING]}}, "does not understand teleport/cases"),
        ({"trim": {"teleport": {"body": ""}}}, "does not understand trim/teleport"),
        ({"cases": [PASSING | {"colour": "red"}]}, "does not understand colour"),
        ({"cases": [{"name": "a", "body": ""}]}, "has no 'valid'"),
        ({"cases": [{"name": "a", "file": "gone.json", "valid": False}]}, "gone.json"),
        ({"trim": {"verdict": {"body": "", "expect": {}}}}, "expects nothing"),
        ({"trim": {"verdict": {"body": "", "expect": {"colour": 1}}}}, "expected colour"),
        ({"trim": {"verdict": {"body": "", "expect": {"poison": {"$x": 1}}}}}, "operator $x"),
        ({"redis": {"list": {"steps": [{"publish": "a"}]}}}, "expects nothing"),
        ({"redis": {"list": {"steps": [{"fly": 1, "keys": {}}]}}}, "does not understand fly"),
    ],
)
def test_what_the_runner_does_not_understand_fails(run, redis_url, manifest, why):
    done = run(manifest, "--redis", redis_url)
    assert done.exit_code == 1
    assert why in done.output


@pytest.mark.parametrize(
    ("manifest", "why"),
    [
        (None, "cannot read"),
        ([], "must hold a JSON object"),
        ({}, "has no case"),
        ({"pulsar": [PASSING]}, "has no case for this SDK"),
        ({"cases": []}, "at least one case"),
        ({"cases": [{}]}, "case 1 of cases must be an object with a name"),
        ({"cases": [PASSING, PASSING]}, "2 cases called 'good'"),
        ({"trim": 7}, "section 'trim' must be an object"),
        ({"trim": {"verdict": 7}}, "trim/verdict must be an object"),
        ({"trim": {"include": "gone.json"}}, "gone.json"),
        ({"conformance_version": "1", "cases": [PASSING]}, "must look like 1.2.3"),
    ],
)
def test_a_missing_or_malformed_suite_is_an_error(run, manifest, why):
    done = run(manifest)
    assert done.exit_code == 2
    assert why in done.stderr


def test_a_manifest_that_is_not_json_is_an_error(run, tmp_path):
    (tmp_path / "manifest.json").write_text("{")
    assert "manifest.json is not JSON" in run().stderr


def test_an_unreachable_redis_skips_with_a_reason(run, unreachable_redis):
    done = run(ON_REDIS, "--redis", unreachable_redis)
    assert done.outcomes["redis", "payload_identity"]["status"] == "skip"
    assert "skipped redis: Redis cannot be reached" in done.output
    assert done.exit_code == 0


def test_an_unreachable_redis_fails_when_it_is_required(run, unreachable_redis, monkeypatch):
    monkeypatch.setenv("BQ_REQUIRE_REDIS", "1")
    done = run(ON_REDIS, "--redis", unreachable_redis)
    assert done.outcomes["redis", "payload_identity"]["status"] == "fail"
    assert done.exit_code == 1
