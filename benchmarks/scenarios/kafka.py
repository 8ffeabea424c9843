"""Kafka's measurements, which leave out the seconds that joining a group takes."""

from contextlib import closing
from typing import Any

from confluent_kafka import Consumer, Producer, TopicPartition

from babelqueue import EnvelopeCodec
from babelqueue.kafka_retry import RetryReinjector
from benchmarks.drivers.base import URN
from benchmarks.scenarios.workload import Workload
from tests.support import wait_until


def consume(work: Workload) -> None:
    _fill_partitions(work, work.driver.queue)
    handler = work.steady_handler()
    # The published SDK gives up while it is still joining.
    while left := work.arrivals.count(0):
        work.driver.consume(left, handler)
    work.expect_each_once()


def publish_many(work: Workload) -> None:
    work.time_bulk_publish()
    _check_written(work)


def reinject(work: Workload) -> None:
    """From the end of the first batch to the end of the last."""
    url, topic = work.driver.url, work.driver.queue
    _fill_partitions(work, f"{topic}.retry.1", ("bq-delay", "1"), ("bq-original-topic", topic))
    reinjector = RetryReinjector(url, work_topics=[topic], retry_tiers_ms=[1], group_id=topic)
    moved = first = wait_until(reinjector.run_once)
    work.start()
    while moved < work.count:
        moved += reinjector.run_once()
    work.stop("reinject", work.count - first)
    reinjector.close()
    _check_written(work)


def _settings(work: Workload) -> dict[str, Any]:
    return {"bootstrap.servers": work.driver.url.removeprefix("kafka://"), "log_level": 0}


def _fill_partitions(work: Workload, topic: str, *extra_headers: tuple[str, str]) -> None:
    """Fill the partitions evenly, since the mock cluster keeps only 5 MiB of each."""
    producer = Producer(_settings(work))
    partitions = len(producer.list_topics(topic).topics[topic].partitions)
    for data in work.payloads():
        envelope = EnvelopeCodec.make(URN, data, queue=work.driver.queue)
        headers = [
            ("bq-job", URN),
            ("bq-trace-id", envelope["trace_id"]),
            ("bq-message-id", envelope["meta"]["id"]),
            ("bq-schema-version", "1"),
            ("bq-source-lang", "python"),
            ("bq-attempts", "0"),
            *extra_headers,
        ]
        body = EnvelopeCodec.encode(envelope)
        producer.produce(topic, body, partition=data["n"] % partitions, headers=headers)
    producer.flush()


def _check_written(work: Workload) -> None:
    topic = work.driver.queue
    with closing(Consumer(_settings(work) | {"group.id": "tally"})) as client:

        def written() -> int:
            numbers = client.list_topics(topic).topics[topic].partitions
            return sum(client.get_watermark_offsets(TopicPartition(topic, n))[1] for n in numbers)

        # The published SDK returns before they are written.
        wait_until(lambda: written() >= work.count)
        work.expect_all(written(), "were written")
