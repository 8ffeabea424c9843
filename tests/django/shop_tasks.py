"""Becomes `shop/tasks.py` in the project of `test_task_backend`."""

import asyncio
import os

import django
from asgiref.sync import sync_to_async
from django.db import connection

from babelqueue import Snooze
from babelqueue.django import get_app

if django.VERSION >= (6, 0):
    from django.tasks import task
else:
    from django_tasks import task

calls = []


@task
def add(a, b=0):
    calls.append(a)
    return {"sum": a + b}


@task(queue_name="slow")
async def query():
    def select():
        with connection.cursor() as cursor:
            cursor.execute("SELECT 7")
            return cursor.fetchone()[0]

    return await sync_to_async(select)()


@task
def fail():
    raise ValueError("no such order")


@task(backend="retrying", takes_context=True)
def succeed_on(context, attempt):
    if context.attempt < attempt:
        raise KeyError(context.attempt)
    return [
        context.task_result.id,
        context.task_result.task.get_result(context.task_result.id).status,
    ]


@task(takes_context=True)
def snooze_once(context):
    calls.append(context.attempt)
    if len(calls) == 1:
        raise Snooze(0)


@task(backend="impatient")
async def hang():

    await asyncio.Event().wait()


@task(takes_context=True)
async def cancel_itself(context):
    await get_app().job_handle(context.task_result.id).acancel()
    await asyncio.Event().wait()


@task
def unstorable():
    calls.append(None)
    return object()


@task(backend="immediate")
def process_id():
    return os.getpid()


def not_a_task():
    calls.append("not a task")
