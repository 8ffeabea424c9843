import time

import pytest
from confluent_kafka import Producer

from babelqueue.testing.contract.rig import envelope
from babelqueue.testing.contract.scanning import listed
from babelqueue.transports.kafka import reader
from tests.contract.stage import URN
from tests.support import wait_until
from tests.transports.kafka.test_consumer import retry


def test_transaction_markers_and_aborted_records_are_not_ready(stage, kafka):
    producer = Producer(kafka.bare | {"transactional.id": stage.queue})
    producer.init_transactions(30)
    for end in (producer.commit_transaction, producer.abort_transaction):
        producer.begin_transaction()
        for n in range(3):
            producer.produce(stage.queue, envelope(n))
        producer.flush()
        end()
    # The markers are written after the transaction's end is confirmed.
    wait_until(lambda: kafka.end_offset(stage.queue) == 8)
    assert stage.publisher.stats().ready == 3
    stage.rig.ack(*stage.rig.take(3))
    stage.rig.close()
    assert stage.publisher.stats().ready == 0
    assert stage.transport.admin.purge(stage.queue) == 0


@pytest.mark.parametrize("options", [{"partitions": 2}])
def test_a_long_backlog_is_counted_without_reading_all_of_it(stage, kafka, monkeypatch):
    monkeypatch.setattr(reader, "_SAMPLE_RECORDS", 10)
    for number in (0, 1):
        kafka.write(stage.queue, *[b"x"] * 50, partition=number)
    assert stage.publisher.stats().ready == 100


@pytest.mark.parametrize("options", [{"retry_tiers_ms": "1000,600000"}])
def test_parked_records_are_delayed_and_overdue_until_they_are_moved(stage, kafka, reinjector):
    def counts():
        stats = stage.publisher.stats()
        return stats.ready, stats.delayed, stats.overdue

    tier = f"{stage.queue}.retry.1"
    kafka.configure(tier, "message.timestamp.type", "CreateTime")
    kafka.write(tier, b"x", b"y", timestamp=int(time.time() - 120) * 1000)
    stage.publisher.publish(URN, {}, delay=600)
    assert counts() == (0, 3, 2)
    wait_until(reinjector.run_once)
    assert counts() == (2, 1, 0)


@pytest.mark.parametrize("sample", [10, 20_000])
def test_finished_records_behind_those_in_backoff_are_not_ready(stage, monkeypatch, sample):
    monkeypatch.setattr(reader, "_SAMPLE_RECORDS", sample)
    rig = stage.rig
    held = rig.hold(2_000)
    rig.settle(*(retry(rig, each, 600) for each in held[::4]))
    rig.ack(*(each for n, each in enumerate(held) if n % 4))
    rig.close()
    stage.publish(1, 2)
    assert stage.publisher.stats().ready == len(listed(rig)) == 502
