import json

import pytest

from babelqueue.admin.messages import inspect, peek
from babelqueue.exceptions import MessageNotFoundError, UnsupportedError


def test_a_message_is_found_in_any_state(app, fail):
    (dead,) = fail("no stock")
    delayed = app.publish("urn:x", {"n": 1}, delay=3600)
    assert inspect(app, "orders", dead).state == "dead"
    assert [inspect(app, "orders", delayed)] == list(peek(app, "orders", "delayed"))
    assert list(peek(app, "orders")) == []


def test_a_broker_without_browsing_is_scanned_and_says_what_it_cannot_see(redis_app, queue):
    *_, last = redis_app.publish_many("urn:x", [{"n": n} for n in range(3)])
    passed = []
    found = inspect(redis_app, queue, last, on_progress=passed.append)
    assert (json.loads(found.body)["data"], sum(passed)) == ({"n": 2}, 2)
    assert redis_app.stats().ready == 3
    with pytest.raises(MessageNotFoundError, match="cannot be seen"):
        inspect(redis_app, queue, "other")
    with pytest.raises(UnsupportedError, match="cannot list delayed messages"):
        list(peek(redis_app, queue, "delayed"))
