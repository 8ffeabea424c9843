"""Reserving and settling on one topic."""

import atexit
import math
import os
import time
from collections.abc import Sequence

from msgspec.structs import replace

from babelqueue.core.messages import Action, Delivery, Failure, Settlement
from babelqueue.exceptions import ConsumerLostError, LeaseLostError, TransportError
from babelqueue.transports.consumer import Consumer, CrashCounter
from babelqueue.transports.kafka.errors import explain
from babelqueue.transports.kafka.group_member import GroupMember
from babelqueue.transports.kafka.offset_tracker import PendingRecord
from babelqueue.transports.kafka.record_buffer import MemoryBudget
from babelqueue.transports.kafka.records import group_mark, marked, replacement_of
from babelqueue.transports.kafka.settings import Settings
from babelqueue.transports.kafka.topics import KEPT_FOR_EVER, TopicPlan, tier_plans
from babelqueue.transports.kafka.writer import Writer

_JOIN_SECONDS = 15.0
"""Allowed for joining the group, after a dead member's session has run out."""
_CHECK_STOP_EVERY = 0.1
_CLOSE_SECONDS = 5.0


class KafkaConsumer(Consumer, CrashCounter):
    def __init__(
        self, settings: Settings, topic: str, writer: Writer, budget: MemoryBudget
    ) -> None:
        self._settings = settings
        self._topic = topic
        self._writer = writer
        self._tier_plans = tier_plans(settings, topic)
        self._mark = group_mark(topic, settings.require_group())
        self._member = GroupMember(settings, topic, budget)
        self._process = os.getpid()
        self.crash_counter = self
        atexit.register(self.close)

    def reserve(self, limit: int, wait: float) -> list[Delivery]:
        member, buffer = self._member, self._member.buffer
        with member.changed:
            taken = self._take(limit, wait)
            # Commit a redelivered record's raised count before it can crash the worker again.
            if any(delivery.lapses for delivery in taken) and not member.commit_now():
                buffer.give_back([buffer.held.pop(d) for d in taken if d in buffer.held])
                raise self._commit_failure()
            member.renewed_at = time.monotonic()
            if taken and buffer.has_room():
                member.changed.notify_all()
        return taken

    def renew(self, held: Sequence[Delivery]) -> list[Delivery]:
        with self._member.changed:
            self._member.renewed_at = time.monotonic()
            ours = self._member.buffer.held
            return [delivery for delivery in held if delivery not in ours]

    def settle(self, batch: Sequence[Settlement]) -> list[Failure]:
        member, buffer = self._member, self._member.buffer
        replaced = [each for each in batch if each.copy and self._is_replaced(each)]
        refused = self._write_copies(replaced)
        failures: list[Failure] = []
        returning: list[PendingRecord] = []
        has_lapsed = False
        with member.changed:
            for settlement in batch:
                delivery = settlement.delivery
                if delivery in refused:
                    failures.append(Failure(settlement, refused[delivery]))
                    buffer.note_stopped(delivery)
                elif (record := buffer.held.pop(delivery, None)) is None:
                    why = f"the record on {self._topic!r} is settled, or its partition has moved"
                    failures.append(Failure(settlement, LeaseLostError(why)))
                else:
                    has_lapsed |= delivery.lapses > 0
                    if settlement.action is Action.ACK or self._is_replaced(settlement):
                        buffer.finish(record)
                    else:
                        returning.append(self._postpone(record, settlement))
            buffer.give_back(returning)
            if has_lapsed:
                # Commit now, or a crash would count one more lease expiry for these records.
                member.commit_now()
            member.note_settled()
        return failures

    def has_backlog(self) -> bool:
        with self._member.changed:
            return self._member.has_backlog()

    def wants_unstarted_back(self) -> bool:
        with self._member.changed:
            is_wanted, self._member.wants_unstarted_back = self._member.wants_unstarted_back, False
            return is_wanted

    def flush(self) -> None:
        with self._member.changed:
            if not self._member.commit_now():
                raise self._commit_failure()

    def read(self, delivery: Delivery) -> int:
        with self._member.changed:
            record = self._member.buffer.held.get(delivery)
            return record.tracker.crashes.get(record.offset, 0) if record else 0

    def write(self, delivery: Delivery, count: int) -> None:
        with self._member.changed:
            if record := self._member.buffer.held.get(delivery):
                tracker = record.tracker
                tracker.crashes.pop(record.offset, None)
                if count:
                    tracker.crashes[record.offset] = count
                tracker.needs_commit = True
                self.flush()

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() == self._process:
            with self._member.changed:
                self._member.stop()
            self._member.thread.join(_CLOSE_SECONDS)

    def _take(self, limit: int, wait: float) -> list[Delivery]:
        """Waits beyond `wait` to join the group or to commit, as the topic may not be empty."""
        member, buffer = self._member, self._member.buffer
        start = time.monotonic()
        while True:
            allowed = member.allowance(limit)
            if allowed < limit:
                member.ask_for_commit()
            if taken := buffer.take(allowed):
                return taken
            if problem := self._problem():
                raise problem
            waited = time.monotonic() - start
            is_empty = allowed and not member.is_starting()
            # A caller that holds records must get back to settle them.
            if is_empty or buffer.held or self.is_stopping():
                if waited >= wait:
                    return []
                member.changed.wait(min(wait - waited, buffer.seconds_until_due()))
            elif waited < max(wait, self._settings.session_timeout + _JOIN_SECONDS):
                member.changed.wait(_CHECK_STOP_EVERY)
            elif not allowed:
                raise self._commit_failure()
            else:
                raise TransportError(
                    f"still waiting to join the group {self._settings.group_id!r} on the Kafka "
                    f"topic {self._topic!r}; another worker may be finishing a long handler"
                )

    def _problem(self) -> TransportError | None:
        if problem := self._member.problem:
            # A copy, since raising the same error again and again lengthens its traceback.
            return type(problem)(*problem.args)
        if not self._member.thread.is_alive():
            return ConsumerLostError(f"the consumer of {self._topic!r} is closed")
        return None

    def _commit_failure(self) -> TransportError:
        late = f"could not commit on the Kafka topic {self._topic!r} in time"
        return self._problem() or TransportError(late)

    def _is_replaced(self, settlement: Settlement) -> bool:
        """Whether a copy in another topic takes the record's place."""
        if settlement.action is Action.RETRY:
            return bool(self._settings.tiers.delays_ms)
        return settlement.action is Action.DEAD_LETTER

    def _postpone(self, record: PendingRecord, settlement: Settlement) -> PendingRecord:
        delay = settlement.delay
        if settlement.action is Action.LEAVE:
            delay = self._settings.session_timeout
        elif copy := settlement.copy:
            delay = copy.delay
            record.attempts = copy.summary.attempts or 0
            record.delivery = replace(record.delivery, lapses=0)
        record.due = math.ceil((time.time() + delay) * 1000) if delay else 0
        return record

    def _write_copies(self, batch: list[Settlement]) -> dict[Delivery, TransportError]:
        """Write dead letters and tier retries. Returns the errors of those that are still held."""
        if not batch:
            return {}
        member, buffer = self._member, self._member.buffer
        with member.changed:
            for each in batch:
                if record := buffer.held.get(each.delivery):
                    record.tracker.needs_commit = True
            # Only a commit tells a worker that stalled whether its partitions have moved.
            is_committed = member.commit_now()
            batch = [each for each in batch if each.delivery in buffer.held]
            if not is_committed:
                return dict.fromkeys([each.delivery for each in batch], self._commit_failure())
        records = [marked(replacement_of(each, self._settings.tiers), self._mark) for each in batch]
        topics = {record.topic for record in records}
        for_dead_letters = TopicPlan(self._topic, KEPT_FOR_EVER)
        needed = {topic: self._tier_plans.get(topic, for_dead_letters) for topic in topics}
        # Nothing renews during the write, which is slow while a broker fails over. It has a
        # timeout, so a rebalance can wait for it.
        member.renewed_at = math.inf
        try:
            errors = self._writer.write_copies(records, needed)
        finally:
            member.renewed_at = time.monotonic()
        return {
            batch[at].delivery: TransportError(explain("write to", records[at].topic, error))
            for at, error in errors.items()
        }
