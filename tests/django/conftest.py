import os
import shutil
import subprocess
import sys

import psycopg
import pytest

MANAGE = """
from django.core.management import execute_from_command_line
execute_from_command_line()
"""
HANDLERS = """
from dataclasses import dataclass
from asgiref.sync import sync_to_async
from django.db import connection
from babelqueue.django import get_app

@dataclass
class Query:
    sql: str

def query(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]

@get_app().handler("urn:plain")
def plain(data: Query):
    print("result", query(data.sql), flush=True)

if ASYNC:
    @get_app().handler("urn:async")
    async def on_loop(data: Query):
        await sync_to_async(plain)(data)
"""


class Project:
    """A Django project in a folder. Each command is a process of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.url = f"sqlite:///{folder}/queue.db"
        self.has_async_handler = False
        databases = {
            alias: {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{folder}/{alias}.db"}
            for alias in ("default", "other")
        }
        self.settings = {
            "INSTALLED_APPS": ["babelqueue.django", "shop"],
            "DATABASES": databases,
            "SECRET_KEY": "test",
            "BABELQUEUE": {"broker_url": self.url, "queue": "orders", "max_attempts": 1},
        }
        (folder / "shop").mkdir()
        (folder / "shop/__init__.py").touch()
        (folder / "manage.py").write_text(MANAGE)

    def start(self, *arguments):
        return self._start_python("manage.py", *arguments)

    def manage(self, *arguments, status=0):
        return self.python("manage.py", *arguments, status=status)

    def _start_python(self, *arguments):
        lines = [f"{name} = {value!r}" for name, value in self.settings.items()]
        (self.folder / "settings.py").write_text("\n".join(lines))
        handlers = f"ASYNC = {self.has_async_handler}{HANDLERS}"
        (self.folder / "shop/babelqueue_handlers.py").write_text(handlers)
        # Python can miss a change that is made within a second of its cached bytecode.
        for cache in ("__pycache__", "shop/__pycache__"):
            shutil.rmtree(self.folder / cache, ignore_errors=True)
        return subprocess.Popen(
            [sys.executable, *arguments],
            cwd=self.folder,
            env=os.environ | {"DJANGO_SETTINGS_MODULE": "settings"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def python(self, *arguments, status=0):
        process = self._start_python(*arguments)
        try:
            output = process.communicate(timeout=50)[0]
        finally:
            process.kill()
        assert process.returncode == status, output
        return output


@pytest.fixture(scope="session")
def migrated_file(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("migrated"))
    project.manage("migrate")
    return project.folder / "default.db"


@pytest.fixture
def project(tmp_path, migrated_file):
    shutil.copy(migrated_file, tmp_path)
    return Project(tmp_path)


@pytest.fixture
def postgres(project, server_url, queue):
    """Moves the project to PostgreSQL, under the application name `queue`."""
    with psycopg.connect(server_url("postgres"), autocommit=True) as admin:
        admin.execute(f'CREATE DATABASE "{queue}-site"')
        project.settings["DATABASES"]["default"] = {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": f"{queue}-site",
            "HOST": admin.info.host,
            "PORT": admin.info.port,
            "USER": admin.info.user,
            "CONN_MAX_AGE": None,
            "OPTIONS": {"application_name": queue},
        }
        project.manage("migrate")
        yield admin
