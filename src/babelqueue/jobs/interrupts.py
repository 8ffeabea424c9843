"""Cancels the task of an async job that has been cancelled. Plain apps never import asyncio."""

import sys
from collections.abc import Awaitable
from functools import partial
from typing import Any

from babelqueue.jobs.runs import Run


def allow(run: Run) -> Any:
    """Let `run.cancel` cancel the current task, and return that task. None outside a loop."""
    asyncio = sys.modules["asyncio"]
    if task := asyncio.current_task() if asyncio._get_running_loop() else None:
        run.interrupt = partial(task.get_loop().call_soon_threadsafe, _interrupt, run, task)
    return task


async def interruptible(run: Run, awaitable: Awaitable[Any]) -> Any:
    """For the coroutine that a plain decorator has returned, which gets a task of its own."""
    task = allow(run)
    if run.is_cancelled:
        task.get_loop().call_soon(_interrupt, run, task)
    try:
        return await awaitable
    finally:
        run.interrupt = None


def is_interrupt(run: Run, error: BaseException) -> bool:
    return run.is_interrupted and isinstance(error, sys.modules["asyncio"].CancelledError)


def _interrupt(run: Run, task: Any) -> None:
    """On the loop. The task runs one job after another, so check that this one has not ended."""
    if run.interrupt and not run.is_interrupted:
        run.is_interrupted = True
        task.cancel()
