"""Confirmed writes, for any number of threads."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from types import MethodType

from confluent_kafka import KafkaError, KafkaException, Message

from babelqueue.core.forks import reset_after_fork
from babelqueue.transports.kafka.errors import is_fatal
from babelqueue.transports.kafka.records import Record
from babelqueue.transports.kafka.settings import Config, Settings
from babelqueue.transports.kafka.topics import TopicPlans, create_topics

Errors = dict[int, KafkaError]
"""By the position of the record."""

_POLL_SECONDS = 0.01
_REPORT_GRACE = 2.0
"""The client looks for timed-out records only once a second."""
_TIMESTAMP_LEEWAY_MS = 60_000
"""A record whose time is further from now gets the time of writing. Retention counts from it, so
an old one could be deleted unread, and brokers refuse one from the future."""
_ALONE_AND_COMPRESSED = {"batch.num.messages": 1, "compression.codec": "gzip"}


class Writer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._brief_wait = min(settings.timeout / 4, 2.0)
        self._written_topics: set[str] = set()
        self._forget_producers()
        reset_after_fork(self._forget_producers)

    def write(self, records: Sequence[Record], needed: TopicPlans | None = None) -> Errors:
        """Wait for every record's report. Topics in `needed` are first created, if missing."""
        if not records:
            return {}
        deadline = self._deadline()
        if needed:
            self._create(needed)
        errors = self._producer_for(records[0].topic, one_by_one=False).write(records, deadline)
        if needed:
            self._written_topics.update(needed)
            self._written_topics -= {records[at].topic for at in errors}
        return errors

    def write_copies(self, records: Sequence[Record], needed: TopicPlans | None = None) -> Errors:
        """As `write`, for records whose originals fitted in a topic.

        They may have done so only compressed, or in smaller batches: a broker refuses a whole
        batch that is over its limit.
        """
        errors = self.write(records, needed)
        large = [at for at in errors if errors[at].code() == KafkaError.MSG_SIZE_TOO_LARGE]
        if large:
            producer = self._producer_for(records[large[0]].topic, one_by_one=True)
            still = producer.write([records[at] for at in large], self._deadline())
            for at in large:
                del errors[at]
            errors |= {large[at]: error for at, error in still.items()}
        return errors

    def close(self) -> None:
        """A producer ends as soon as no write is using it."""
        self._producers: dict[bool, _SharedProducer] = {}

    def _create(self, needed: TopicPlans) -> None:
        """Create topics with our retention, not the broker's. The write reports any failure."""
        new = {name: needed[name] for name in needed.keys() - self._written_topics}
        if new and self._settings.creates_topics:
            create_topics(self._settings, new, self._brief_wait)

    def _deadline(self) -> float:
        return time.monotonic() + self._settings.timeout + _REPORT_GRACE

    def _producer_for(self, topic: str, *, one_by_one: bool) -> "_SharedProducer":
        with self._lock:
            producer = self._producers.get(one_by_one)
            if producer is None or producer.errors.is_broken:
                producer = _SharedProducer(
                    self._settings, _ALONE_AND_COMPRESSED if one_by_one else {}
                )
                producer.connect(topic, self._brief_wait)
                self._producers[one_by_one] = producer
            return producer

    def _forget_producers(self) -> None:
        self._lock = threading.Lock()
        self._producers = {}


class _ErrorLog:
    """What a producer's error callback has heard. It is separate to avoid a reference cycle."""

    is_broken = False
    """Whether the next write needs a new producer."""
    last_error = ""

    def note(self, error: KafkaError) -> None:
        self.is_broken |= is_fatal(error)
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self.last_error = error.str()

    def timeout(self) -> KafkaError:
        cause = f" (last connection error: {self.last_error})" if self.last_error else ""
        return KafkaError(KafkaError._MSG_TIMED_OUT, f"not confirmed in time{cause}")


class _SharedProducer:
    """One producer. One waiting thread at a time polls it for everybody's reports."""

    def __init__(self, settings: Settings, fixed: Config) -> None:
        self.errors = _ErrorLog()
        self._producer = settings.producer({"error_cb": self.errors.note, **fixed})
        self._turn = threading.Condition()
        self._is_polled = False

    def connect(self, topic: str, timeout: float) -> None:
        """Without this, a new producer waits half a second before it asks for its id."""
        with suppress(KafkaException):
            self._producer.list_topics(topic, timeout)

    def write(self, records: Sequence[Record], deadline: float) -> Errors:
        reports: dict[int, KafkaError | None] = {}

        def report(position: int, error: KafkaError | None, _: Message | None = None) -> None:
            reports[position] = error

        produce, now = self._producer.produce, round(time.time() * 1000)
        earliest, latest = now - _TIMESTAMP_LEEWAY_MS, now + _TIMESTAMP_LEEWAY_MS
        for position, record in enumerate(records):
            while True:
                try:
                    # Positional arguments, and a bound method for a `partial`, are both for speed.
                    produce(
                        record.topic,
                        record.value,
                        record.key,
                        -1,
                        MethodType(report, position),
                        None,
                        record.timestamp if earliest < record.timestamp < latest else 0,
                        record.headers,
                    )
                except BufferError:
                    if time.monotonic() > deadline:
                        return self._errors(reports, len(records))
                    self._poll(reports, len(records))
                    continue
                except KafkaException as error:
                    report(position, error.args[0])
                break
        while len(reports) < len(records) and time.monotonic() < deadline:
            self._poll(reports, len(records))
        return self._errors(reports, len(records))

    def _poll(self, reports: dict[int, KafkaError | None], expected: int) -> None:
        with self._turn:
            if len(reports) == expected:
                return
            if self._is_polled:
                self._turn.wait(_POLL_SECONDS)
                return
            self._is_polled = True
        try:
            self._producer.flush(_POLL_SECONDS)  # Unlike a poll, it skips linger.ms.
        except KafkaException:
            self.errors.is_broken = True
        finally:
            with self._turn:
                self._is_polled = False
                self._turn.notify_all()
        if len(reports) < expected:
            time.sleep(0)  # Under gevent, other greenlets cannot run while the client waits.

    def _errors(self, reports: dict[int, KafkaError | None], count: int) -> Errors:
        if len(reports) == count and not any(reports.values()):
            return {}
        # A producer remembers that a topic was forbidden, long after access is granted.
        self.errors.is_broken |= any(
            is_fatal(error) or error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED
            for error in list(reports.values())
            if error is not None
        )
        timeout = self.errors.timeout()
        return {
            position: timeout if error.code() == timeout.code() else error
            for position in range(count)
            if (error := reports.get(position, timeout)) is not None
        }
