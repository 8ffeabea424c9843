import time
from collections import Counter

import pytest

from babelqueue import BabelQueue, current_job
from babelqueue.exceptions import ConfigurationError
from tests.support import wait_until

URN = "urn:test:ordered"


@pytest.fixture(params=["memory", "redis", "postgres"])
def app(request, server_url):
    with BabelQueue("memory://" if request.param == "memory" else server_url(request.param)) as app:
        yield app


def fill(app, queue, sizes):
    ran = []
    app.register(URN, lambda data: ran.append(current_job().queue.removeprefix(queue)))
    for name, size in sizes.items():
        app.publish_many(URN, [{}] * size, queue=queue + name)
    return ran


def test_strict_order_empties_the_first_queue_first(app, queue):
    ran = fill(app, queue, {"free": 300, "paid": 300})
    app.run([queue + "paid", queue + "free"], order="strict", max_messages=600, timeout=None)
    assert ran == ["paid"] * 300 + ["free"] * 300


def test_under_strict_order_a_new_message_overtakes_a_slow_backlog(app, queue, running):
    ran = fill(app, queue, {"free": 50})

    @app.middleware
    def slowly(job):
        if len(ran) == 2:
            app.publish(URN, {}, queue=queue + "paid")
        time.sleep(0.12)
        yield

    with running(app, [queue + "paid", queue + "free"], order="strict"):
        wait_until(lambda: "paid" in ran)
    assert ran.index("paid") <= 4


def test_weights_share_a_worker_and_an_empty_queue_holds_up_none(app, queue):
    ran = fill(app, queue, {"free": 1_000, "paid": 1_000})
    weights = {queue + "paid": 3, queue + "free": 1, queue + "empty": 5}
    assert app.run(weights, max_messages=2_000, timeout=None) == 2_000
    for count in (100, 1_000):
        assert 0.7 < Counter(ran[:count])["paid"] / count < 0.8


@pytest.mark.parametrize("order", ["random", {"a": 1}, {"a": 1, "b": 0}, {"a": 1, "b": 1, "c": 1}])
def test_a_bad_order_is_refused(order):
    with BabelQueue("memory://") as app, pytest.raises(ConfigurationError, match=r"order|weight"):
        app.run(["a", "b"], order=order)
