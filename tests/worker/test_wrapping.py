import asyncio
import inspect
import threading

import pytest

from babelqueue.core.steps import Run, wrap_handler


def divide(data):
    return 6 // data["by"]


async def divide_async(data, meta):
    return divide(data)


def around(data, meta, envelope):
    thread = yield threading.current_thread
    try:
        return (yield Run({"by": data["by"] - 1})), thread
    except ZeroDivisionError:
        return "caught", thread


@pytest.mark.parametrize("handler", [divide, divide_async, lambda data: divide_async(data, {})])
@pytest.mark.parametrize(("by", "expected"), [(3, 3), (1, "caught")])
def test_results_and_errors_come_back_at_the_yield(handler, by, expected):
    outcome = wrap_handler(handler, around)({"by": by})
    result, thread = asyncio.run(outcome) if inspect.isawaitable(outcome) else outcome
    assert result == expected
    assert (thread is threading.current_thread()) == (handler is not divide_async)
