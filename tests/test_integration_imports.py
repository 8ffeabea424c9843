import subprocess
import sys

import pytest


def import_without(package, module):
    program = f"import sys; sys.modules[{package!r}] = None; import babelqueue.{module}"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("package", "extra"),
    [("opentelemetry", "otel"), ("django", "django"), ("celery", "celery"), ("starlette", "web")],
)
def test_a_missing_extra_names_itself(package, extra):
    assert f"with the extra [{extra}]" in import_without(package, extra).stderr.splitlines()[-1]


def test_the_testing_helpers_do_not_need_pytest():
    assert import_without("pytest", "testing").returncode == 0


def test_reload_names_its_extra():
    assert "with the extra [reload]" in import_without("watchfiles", "cli.runner.reloading").stderr
