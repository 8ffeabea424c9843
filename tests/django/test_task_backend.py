"""On Django 6 these test its own tasks framework, and on earlier versions the backport."""

import shutil
from pathlib import Path

import django
import pytest

HERE = Path(__file__).parent
BACKEND = "babelqueue.django.task_backend.BabelQueueBackend"
FRAMEWORK = "django.tasks" if django.VERSION >= (6, 0) else "django_tasks"

ENQUEUE_WORK_AND_READ = """
import subprocess, sys
from shop import tasks

sent = tasks.process_id.using(backend="default", queue_name="spare").enqueue()
worker = subprocess.Popen([sys.executable, "manage.py", "babelqueue_worker", "--max-messages=1"])
assert worker.wait() == 0
result = tasks.add.get_backend().get_result(sent.id)
assert result.return_value == worker.pid and result.worker_ids[0].endswith(f":{worker.pid}")
"""


@pytest.fixture
def site(project):
    shutil.copy(HERE / "shop_tasks.py", project.folder / "shop/tasks.py")
    if FRAMEWORK == "django_tasks":
        project.settings["INSTALLED_APPS"].append(FRAMEWORK)
    project.settings["TASKS"] = {
        "default": {"BACKEND": BACKEND, "QUEUES": ["default", "slow", "spare"]},
        "retrying": {"BACKEND": BACKEND, "OPTIONS": {"max_attempts": 3}},
        "impatient": {"BACKEND": BACKEND, "OPTIONS": {"timeout": 0.01}},
        "immediate": {"BACKEND": f"{FRAMEWORK}.backends.immediate.ImmediateBackend"},
    }
    return project


def test_tasks_under_djangos_own_runner(site):
    site.settings["DATABASES"]["default"]["TEST"] = {"NAME": str(site.folder / "test.db")}
    count = Path(shutil.copy(HERE / "with_tasks.py", site.folder)).read_text().count("def test_")
    assert f"Ran {count} tests" in site.manage("test", "with_tasks")


def test_a_worker_finds_the_tasks_of_installed_apps_and_another_process_gets_the_result(site):
    site.manage("shell", "-c", ENQUEUE_WORK_AND_READ)
