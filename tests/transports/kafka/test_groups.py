"""Consuming needs a named group, and groups that share a topic keep out of each other's way."""

import json

import pytest

from babelqueue import BabelQueue
from babelqueue.exceptions import ConfigurationError
from babelqueue.redrive import redrive
from babelqueue.testing.contract.rig import bodies, envelope
from babelqueue.testing.contract.scanning import listed
from tests.contract.stage import URN, fail
from tests.contract.test_redrive import record
from tests.support import wait_until


class Service:
    """A worker in a group of its own, whose handler fails while `is_broken`."""

    def __init__(self, stage, name):
        self.handled, self.is_broken = [], False
        self._stage, self._url = stage, f"{stage.url}-{name}"
        self.app = stage.app(url=self._url)

    def start(self, max_attempts=1):
        return self._stage.work(
            self._handle, url=self._url, max_attempts=max_attempts, retry_backoff=0
        )

    def counts(self):
        stats = self.app.stats()
        return stats.ready, stats.dead

    def redrive(self, **options):
        return redrive(self.app.transport, self._stage.dead.queue, **options).redriven

    def _handle(self, data):
        self.handled.append(data["n"])
        assert not self.is_broken


@pytest.fixture
def billing(stage):
    return Service(stage, "billing")


@pytest.fixture
def email(stage):
    return Service(stage, "email")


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


def test_a_dead_letter_and_its_redrive_are_for_the_group_that_failed(stage, billing, email):
    billing.is_broken = True
    billing.start()
    stop_email = email.start()
    stage.publish(1)
    wait_until(lambda: billing.counts() == (0, 1) and email.handled)
    stop_email()
    assert email.counts() == (0, 0)
    assert listed(stage.rig_on(email.app.transport).dead_letters()) == []
    assert email.redrive() == email.app.transport.admin.purge(stage.dead.queue) == 0

    billing.is_broken = False
    assert billing.redrive() == 1
    assert email.counts() == (0, 0)
    email.start()
    stage.publish(2)
    wait_until(lambda: 2 in billing.handled and 2 in email.handled)
    assert (billing.handled, email.handled) == ([1, 1, 2], [1, 2])
    wait_until(lambda: billing.counts() == email.counts() == (0, 0))


@pytest.mark.parametrize("options", [{"retry_tiers_ms": 50}])
def test_a_tier_retry_is_for_the_group_that_failed(stage, billing, email, reinjector):
    billing.is_broken = True
    billing.start(max_attempts=2)
    email.start()
    stage.publish(1)
    wait_until(lambda: billing.app.stats().delayed == 1)
    assert email.app.stats().delayed == 0
    billing.is_broken = False
    stage.publisher.publish(URN, {"n": "for both"}, delay=0.05)
    assert reinjector.run(max_idle=0) == 2
    wait_until(lambda: "for both" in billing.handled and "for both" in email.handled)
    assert (billing.handled, email.handled) == ([1, 1, "for both"], [1, "for both"])


def test_a_dead_letter_that_names_no_group_is_for_every_group(stage, billing, email):
    """Other SDKs write these, and nothing says whose they are."""
    stage.dead.send(record(json.dumps({"job": URN, "data": {"n": 1}}).encode(), stage.queue))
    assert billing.counts() == email.counts() == (0, 1)
    assert billing.redrive() == 1
    assert billing.counts() == email.counts() == (1, 0)


def test_a_redrive_to_another_topic_is_for_whoever_reads_that(stage, kafka, billing):
    billing.is_broken = True
    billing.start()
    stage.publish(1)
    wait_until(lambda: billing.counts() == (0, 1))
    elsewhere = stage.rig.another(f"{stage.queue}-repairs")
    kafka.create_queue(elsewhere.queue)
    assert billing.redrive(to_queue=elsewhere.queue) == 1
    assert stage.publisher.stats(elsewhere.queue).ready == 1
    assert elsewhere.take_one().headers == {}


def test_another_groups_record_between_unsettled_ones_is_not_inherited(stage, kafka):
    first, last = envelope(1), envelope(2)
    stage.rig.send(first)
    kafka.write(stage.queue, b"theirs", headers={"bq-group": f"{stage.queue}/other"})
    stage.rig.send(last)
    for _ in range(2):
        assert bodies(stage.rig.take(2)) == [first, last]
        stage.rig.assert_empty()
        stage.rig.close()
