"""A Django project in the working folder, with `django.db` and the queue `tasks.db`."""

import json
import os
import sys

import django
from django.conf import settings
from django.core.management import call_command
from django.db import transaction

from babelqueue.django import get_app, publish
from tests.upgrade.write_released import URN, data_of

HAS_TASKS = django.VERSION >= (6, 0)
settings.configure(
    INSTALLED_APPS=["babelqueue.django", "babelqueue.django.outbox"]
    + ([] if HAS_TASKS else ["django_tasks"]),
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "django.db"}},
    BABELQUEUE={"broker_url": "sqlite:///tasks.db", "queue": "orders"},
    TASKS={"default": {"BACKEND": "babelqueue.django.task_backend.BabelQueueBackend"}},
)
django.setup()
if HAS_TASKS:
    from django.tasks import task
else:
    from django_tasks import task


@task
def total(prices):
    return sum(prices)


def write():
    from babelqueue.testing import drain

    call_command("migrate", verbosity=0)
    finished = total.enqueue([3, 4])
    drain(get_app(), "default")
    print(json.dumps([finished.id, total.enqueue(prices=[5, 6]).id]), flush=True)
    get_app().close()
    with transaction.atomic():
        transaction.on_commit(lambda: os._exit(0))  # Before the message can be sent.
        publish(URN, data_of("pending"), headers={"tenant": "acme"}, key="k", priority=3, delay=1)


def read(count, *task_ids):
    """Migrates, and prints the messages that a worker then handles, and the tasks' results."""
    from babelqueue import headers_from_context
    from babelqueue.testing import drain

    call_command("migrate", verbosity=0)
    handled = []
    get_app().register(URN, lambda data: handled.append([data, dict(headers_from_context())]))
    get_app().run("orders", max_messages=int(count), timeout=None)
    drain(get_app(), "default")
    results = map(total.get_result, task_ids)
    print(json.dumps([handled, [[it.args, it.kwargs, it.return_value] for it in results]]))


def main():
    globals()[sys.argv[1]](*sys.argv[2:])
