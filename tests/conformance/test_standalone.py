"""The runner as a program, in a folder that has nothing else of the project."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers.programs import find_program

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run_without(tmp_path, monkeypatch):
    """Runs our suite as if these modules were not installed."""
    shutil.copytree(ROOT / "conformance", tmp_path / "conformance")
    shutil.copy(ROOT / "conformance-known-gaps.json", tmp_path)
    monkeypatch.delenv("BQ_REDIS_URL", raising=False)

    def run(*modules):
        program = (
            f"import runpy, sys; sys.modules.update(dict.fromkeys({modules}));"
            "runpy.run_module('conformance', run_name='__main__')"
        )
        command = [sys.executable, "-c", program]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_it_starts_redis_and_passes_without_the_tests(run_without, tmp_path, monkeypatch):
    redis_folder = find_program("redis-server", "redis-server").parent
    monkeypatch.setenv("PATH", str(redis_folder), prepend=":")
    done = run_without("tests", "pytest")
    assert done.returncode == 0, done.stdout + done.stderr
    sections = json.loads((tmp_path / "results.json").read_text())["sections"]
    assert {outcome["status"] for outcome in sections["redis"].values()} == {"pass"}


@pytest.mark.parametrize(
    ("modules", "named"),
    [
        (("jsonschema",), "jsonschema"),
        (("opentelemetry",), "opentelemetry-sdk"),
        (("click", "confluent_kafka", "jsonschema_rs"), "click, confluent-kafka, jsonschema-rs"),
    ],
)
def test_missing_packages_are_named_in_one_line(run_without, modules, named):
    done = run_without(*modules)
    (line,) = done.stderr.splitlines()
    assert f"needs {named}, which" in line
    assert line.endswith("pip install '.[conformance]'")
    assert done.returncode == 2
