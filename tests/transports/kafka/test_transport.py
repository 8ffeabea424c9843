import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from babelqueue.exceptions import (
    ConfigurationError,
    MessageTooLargeError,
    TransportError,
    UnsupportedError,
)
from babelqueue.kafka_transport import KafkaTransport
from babelqueue.testing.contract.rig import envelope
from tests.contract.stage import URN
from tests.support import wait_until

JAVA_HASHES = {b"21": -973932308, b"foobar": -790332482, b"abc": 479470107, b"": 275646681}


@pytest.mark.parametrize("options", [{"partitions": 7}])
def test_a_key_lands_in_the_partition_that_java_chooses(stage, kafka):
    for key in JAVA_HASHES:
        stage.publisher.publish(URN, {}, key=key)
    landed = {record.key(): record.partition() for record in kafka.read(stage.queue, 4)}
    assert landed == {key: (hashed & 0x7FFFFFFF) % 7 for key, hashed in JAVA_HASHES.items()}


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"queue": "no spaces"}, ConfigurationError),
        ({"headers": {"bq-attempts": "9"}}, ConfigurationError),
        ({"headers": {"note": "x" * 1_000_000}}, MessageTooLargeError),
        ({"key": "x" * 1_000_000}, MessageTooLargeError),
        ({"delay": 1}, UnsupportedError),
    ],
)
def test_what_kafka_cannot_carry_is_refused(stage, given, error):
    with pytest.raises(error):
        stage.publisher.publish(URN, {}, **given)
    assert stage.publisher.stats().ready == 0


def test_parking_without_tiers_raises(stage):
    with pytest.raises(UnsupportedError, match="retry_tiers_ms"):
        stage.transport.publish_delayed(stage.queue, envelope(), 0)
    with pytest.raises(UnsupportedError, match="retry_tiers_ms"):
        stage.transport.send([stage.rig.outgoing(envelope(), delay=1)])


@pytest.mark.parametrize("options", [{"allow.auto.create.topics": "false"}])
def test_a_missing_topic_names_the_setup_command_and_works_once_it_exists(stage):
    rig = stage.rig.another(f"{stage.queue}-missing")
    with pytest.raises(TransportError, match="babelqueue setup"):
        rig.fill(1)
    with pytest.raises(TransportError, match="babelqueue setup"):
        rig.take_one()
    stage.broker.create_queue(rig.queue)

    def succeeds(action):
        try:
            return action()
        except TransportError:
            return None

    wait_until(lambda: succeeds(lambda: rig.fill(1)))
    wait_until(lambda: succeeds(rig.take_one))


def test_setup_creates_what_is_missing_and_a_dry_run_nothing(kafka, queue):
    admin = KafkaTransport(f"{kafka.address}?retry_tiers_ms=5,10&partitions=3").admin
    names = [queue, f"{queue}.dlq", f"{queue}.retry.1", f"{queue}.retry.2"]
    for dry_run in (True, False):
        made = admin.setup(queue, names[1], dry_run=dry_run)
        assert [(each.name, each.existed) for each in made] == [(name, False) for name in names]
    assert all(each.existed for each in admin.setup(queue, names[1], dry_run=True))
    assert kafka.setting(names[3], "message.timestamp.type") == "LogAppendTime"
    assert len(kafka.admin().list_topics().topics[queue].partitions) == 3


def test_setup_says_created_only_of_a_topic_that_it_created(kafka, queue):
    """A broker's list of topics can be out of date by the time of the creation."""
    admin = KafkaTransport(kafka.address).admin
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda _: admin.setup(queue, f"{queue}.dlq"), range(8)))
    created = [each.name for run in runs for each in run if not each.existed]
    assert sorted(created) == [queue, f"{queue}.dlq"]


def test_the_count_is_the_lag_of_the_group(stage):
    stage.rig.fill(5)
    stage.rig.ack(*stage.rig.take(2))
    wait_until(lambda: stage.publisher.stats().ready == 3)
    assert stage.transport.admin.count(f"{stage.queue}-missing").ready == 0


def test_only_an_envelope_of_about_now_gives_the_record_its_timestamp(stage, kafka):
    now = int(time.time() * 1000)
    # Retention could delete the old ones unread, and the broker refuses the future ones.
    for created_at in (now - 5_000, now - 1_800_000, 1, -1, now + 7_200_000, 2**70):
        body = json.dumps({"job": URN, "meta": {"created_at": created_at}})
        stage.transport.publish(stage.queue, body)
    recent, *others = (record.timestamp()[1] for record in kafka.read(stage.queue, 6))
    assert recent == now - 5_000
    assert all(now <= each <= time.time() * 1000 + 1 for each in others)
