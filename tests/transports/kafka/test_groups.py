"""Consuming needs a named group, and groups that share a topic keep out of each other's way."""

import pytest

from babelqueue import BabelQueue
from babelqueue.exceptions import ConfigurationError
from babelqueue.redrive import redrive
from tests.contract.stage import URN, fail


@pytest.mark.parametrize(
    "read",
    [
        lambda app: app.run(),
        lambda app: app.consume(max_messages=1),
        lambda app: app.stats(),
        lambda app: app.transport.pop("orders"),
        lambda app: app.transport.admin.purge("orders"),
        lambda app: redrive(app.transport, "orders.dlq"),
    ],
)
def test_reading_without_a_group_fails_before_it_connects(read):
    with BabelQueue("kafka://127.0.0.1:1") as app:
        app.register(URN, fail)
        with pytest.raises(ConfigurationError, match="use group_id=babelqueue"):
            read(app)


def test_publishing_needs_no_group(stage, kafka):
    stage.app(url=kafka.address).publish(URN, {"n": 1})
    assert stage.take_numbers(1) == [1]


def test_the_start_up_log_names_the_group(caplog):
    with BabelQueue("kafka://127.0.0.1:1?group_id=billing") as app, caplog.at_level("INFO"):
        app.register(URN, fail)
        app.stop()
        app.run()
    assert "from kafka://127.0.0.1:1 in group 'billing'" in caplog.text
