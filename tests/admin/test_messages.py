import json

import pytest

from babelqueue import BabelQueue
from babelqueue.admin.messages import inspect, peek
from babelqueue.exceptions import MessageNotFoundError, UnsupportedError


def test_a_message_is_found_in_any_state(app, fail):
    (dead,) = fail("no stock")
    delayed = app.publish("urn:x", {"n": 1}, delay=3600)
    assert inspect(app, "orders", dead).state == "dead"
    assert [inspect(app, "orders", delayed)] == list(peek(app, "orders", "delayed"))
    assert list(peek(app, "orders")) == []


def test_a_broker_without_browsing_is_scanned_and_says_what_it_cannot_see():
    with BabelQueue("memory://?like=amqp", queue="orders") as app:
        *_, last = app.publish_many("urn:x", [{"n": n} for n in range(3)])
        passed = []
        found = inspect(app, "orders", last, on_progress=passed.append)
        assert (json.loads(found.body)["data"], sum(passed)) == ({"n": 2}, 2)
        assert app.stats().ready == 3
        with pytest.raises(MessageNotFoundError, match="cannot be seen"):
            inspect(app, "orders", "other")
        with pytest.raises(UnsupportedError, match="cannot list delayed messages"):
            list(peek(app, "orders", "delayed"))
