"""Moves parked records back to their work topics when they are due."""

import math
import time
from collections.abc import Iterable
from typing import Any

from babelqueue.core.closing import Closeable
from babelqueue.exceptions import ConfigurationError, TransportError, seconds
from babelqueue.transports.kafka.errors import explain, working_on
from babelqueue.transports.kafka.records import reinjected
from babelqueue.transports.kafka.settings import REINJECTOR_GROUP, Settings, check_topic, log
from babelqueue.transports.kafka.tier_reader import RETRY_SECONDS, TierReader
from babelqueue.transports.kafka.writer import Writer


class RetryReinjector(Closeable):
    """Serves every tier of `work_topics`. Options in the URL win over arguments.

    Only `stop` may be called from another thread.
    """

    def __init__(
        self,
        url: str,
        *,
        work_topics: Iterable[str],
        retry_tiers_ms: Iterable[int] | None = None,
        group_id: str = REINJECTOR_GROUP,
        delivery_timeout: float = 30.0,
        **client_config: Any,
    ) -> None:
        self._settings = Settings(
            url, None, delivery_timeout, retry_tiers_ms, client_config, group_id
        )
        if not self._settings.tiers.delays_ms:
            raise ConfigurationError("there are no retry tiers; add ?retry_tiers_ms= to the URL")
        self._topics = [] if isinstance(work_topics, str) else list(work_topics)
        if not self._topics:
            raise ConfigurationError("work_topics must be a list of at least one topic")
        self._delays: dict[str, float] = {}
        self._work_topic_of: dict[str, str] = {}
        for topic in self._topics:
            for tier, delay_ms in self._settings.tiers.topics(check_topic(topic)).items():
                self._delays[check_topic(tier)] = delay_ms / 1000
                self._work_topic_of[tier] = topic
        self._writer = Writer(self._settings)
        self._reader: TierReader | None = None
        self._is_stopping = False

    def run(self, max_idle: float | None = None) -> int:
        """Reinject until `stop`, or until nothing has been parked for `max_idle` seconds.

        Returns how many records moved. Only a run with `max_idle` gives up on a failing broker.
        """
        idle = math.inf if max_idle is None else seconds("max_idle", max_idle)
        log.info("moving due messages on %s", ", ".join(map(repr, self._topics)))
        total = 0
        busy_at = healthy_at = time.monotonic()
        problem = TransportError(
            f"could not start reading {', '.join(self._delays)}; check the brokers, and create "
            "the topics with `babelqueue setup --url URL --queue NAME`"
        )
        while not self._is_stopping:
            moved = 0
            try:
                moved = self.run_once()
            except TransportError as error:
                log.warning("reinjecting failed; trying again: %s", error)
                problem = error
            total += moved
            now, reader = time.monotonic(), self._reader
            if reader and reader.is_healthy():
                healthy_at = now
            elif now - healthy_at > max(idle, self._settings.timeout):
                raise problem
            if moved or not (reader and reader.is_drained()):
                busy_at = now
            elif now - busy_at >= idle:
                break
        return total

    def run_once(self) -> int:
        """Poll once, briefly, and return how many records moved. The first calls only connect."""
        self._reader = self._reader or TierReader(self._settings, self._delays)
        try:
            with working_on("read", ", ".join(self._delays)):
                moved, refusal = self._move(self._reader)
        except TransportError:
            self._leave()
            time.sleep(RETRY_SECONDS)
            raise
        if refusal:
            raise TransportError(refusal)
        return moved

    def stop(self) -> None:
        """End `run` after its current batch. Safe in a signal handler."""
        self._is_stopping = True

    def close(self) -> None:
        self._leave()
        self._writer.close()

    def _leave(self) -> None:
        reader, self._reader = self._reader, None
        if reader:
            reader.close()

    def _move(self, reader: TierReader) -> tuple[int, str]:
        """How many records moved, and why any did not."""
        due = reader.due()
        records = [
            reinjected(message, self._work_topic_of[at.topic]) for at in due for message in due[at]
        ]
        errors = self._writer.write_copies(records)
        first = total = 0
        for at, batch in due.items():
            # No record may overtake another, so a partition moves up to its first failure.
            moved = next((n for n in range(len(batch)) if first + n in errors), len(batch))
            reader.advance(at, batch, moved)
            first += len(batch)
            total += moved
        reader.commit()
        if not errors:
            return total, ""
        return total, explain("write to", records[min(errors)].topic, errors[min(errors)])
