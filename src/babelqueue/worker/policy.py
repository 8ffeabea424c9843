"""What becomes of each delivery. Pure: the clock and chance are passed in."""

import logging
import random
import time
from collections.abc import Callable
from typing import Any

from babelqueue.core.backoff import Backoff
from babelqueue.core.cleartext import logging_errors
from babelqueue.core.context import MIN_RELEASE_DELAY, Call, Postpone, Scope, Skip, Source
from babelqueue.core.features import Traits
from babelqueue.core.messages import REASON_HEADER, Action, Delivery, Outgoing, Settlement
from babelqueue.core.routes import Route, Routes, UnknownUrnRoute
from babelqueue.envelope import records
from babelqueue.envelope.expiry import seconds_late
from babelqueue.envelope.extensions import extensions_of
from babelqueue.envelope.reading import Envelope, Poison, read
from babelqueue.envelope.records import text_of
from babelqueue.envelope.reemit import reemit
from babelqueue.envelope.rules import INT64_MAX, SCHEMA_VERSION
from babelqueue.envelope.summary import Summary, summarize
from babelqueue.envelope.text import BLANK, bounded
from babelqueue.exceptions import Reject, Retry, Snooze, UnknownUrnError, seconds
from babelqueue.worker.isolation import FATAL_CRASHES
from babelqueue.worker.settings import Settings, UnknownUrnStrategy
from babelqueue.worker.tracebacks import format_traceback

log = logging.getLogger("babelqueue.worker")

_LEAST_SNOOZE = 0.01


def _no_handler(data: object, meta: object, envelope: dict[str, Any]) -> None:
    raise UnknownUrnError(_unknown(envelope["job"]))


def _unknown(urn: str) -> str:
    return f"no handler is registered for {bounded(urn, 300)!r}"


class Policy:
    """The rules for one queue."""

    def __init__(
        self,
        queue: str,
        dead_letter_queue: str,
        routes: Routes,
        settings: Settings,
        traits: Traits,
        clock: Callable[[], float] = time.time,
        chance: Callable[[], float] = random.random,
    ) -> None:
        self.queue = queue
        self.dead_letter_queue = dead_letter_queue
        self._routes = routes
        self._unknown = UnknownUrnRoute(_no_handler, backoff=routes.backoff)
        self._settings = settings
        self._traits = traits
        self._clock = clock
        self._chance = chance
        self.scope = Scope()

    def admit(self, delivery: Delivery, source: Source) -> Call | Settlement:
        """The call to make, or the settlement of a delivery that no handler may see."""
        if delivery.expires_at is not None and delivery.expires_at <= self._clock():
            return Settlement(Action.RELEASE, delivery)  # for its transport to expire
        stated = delivery.version
        if stated is not None and stated != "1" and stated.strip(BLANK):
            return self._unsupported(delivery, stated)
        if len(delivery.body) > self._traits.max_message_bytes:
            limit = self._traits.max_message_bytes
            return self._poison(delivery, f"the body is larger than the limit of {limit:,} bytes")
        envelope = delivery.envelope or read(delivery.body, self._settings.empty_array_as_object)
        if isinstance(envelope, Poison):
            if self._is_laravels_to_run(envelope.members):
                return self._release_unknown(delivery, "it is a native Laravel job")
            return self._poison(delivery, envelope.cause)
        version = envelope.meta.get("schema_version")
        if version != SCHEMA_VERSION and version is not None:
            return self._unsupported(delivery, str(version))
        if "ext" in envelope.meta:
            delivery.extensions = extensions_of(envelope.meta)
            if settlement := self._expired(delivery, envelope):
                return settlement
        if delivery.attempts is not None or delivery.min_attempts:
            _adopt_broker_count(envelope, delivery)
        if delivery.crashes >= FATAL_CRASHES:
            why = f"the worker died or stalled {delivery.crashes} times on this message alone"
            return self._give_up(delivery, "failed", envelope.attempts + 1, why)
        route = self._routes.get(envelope.job) or self._routes.catch_all
        if route is None and (settlement := self._unrouted(delivery, envelope)):
            return settlement
        return Call(route or self._unknown, envelope, delivery, source, self.scope)

    def max_attempts_of(self, delivery: Delivery) -> int | None:
        """None if no handler would see it."""
        route = self._routes.get(summarize(delivery.body).urn) or self._routes.catch_all
        return (route.max_attempts or self._settings.max_attempts) if route else None

    def conclude(self, call: Call, error: BaseException) -> Settlement:
        """The settlement of a call that raised."""
        route, delivery = call.route, call.delivery
        why = text_of(error)
        if isinstance(error, Postpone):
            reason = str(error) or None
            return Settlement(
                Action.RELEASE, delivery, None, error.delay, reason, resumed=error.resumed
            )
        if isinstance(error, Snooze):
            # With no delay it would go first, and keep the queue's other messages waiting.
            return Settlement(Action.RELEASE, delivery, None, max(error.delay, _LEAST_SNOOZE), why)
        if isinstance(error, Skip):
            return Settlement(Action.ACK, delivery, error=why)
        attempts = min(_earlier_failures(call) + 1, INT64_MAX)
        permanent = isinstance(error, (Reject, route.permanent))
        if not permanent and attempts < (route.max_attempts or self._settings.max_attempts):
            body = self._rewritten(delivery, lambda: reemit(delivery.body, attempts))
            if body is not None:
                copy = self._copy(delivery, self.queue, body, attempts)
                copy.delay = self._retry_delay(route, attempts, error)
                return Settlement(Action.RETRY, delivery, copy, copy.delay, why)
        reason = "unknown_urn" if route is self._unknown else "failed"
        return self._give_up(delivery, reason, attempts, why, error)

    def blames_the_message(self, call: Call, error: BaseException) -> bool:
        """Whether the failure says nothing about the health of what handlers depend on."""
        return call.route is self._unknown or isinstance(
            error, (Reject, Snooze, Skip, call.route.permanent)
        )

    def _retry_delay(self, route: Route, failures: int, error: BaseException) -> float:
        if delays := self._traits.retry_delays:
            return delays[min(failures, len(delays)) - 1]
        if isinstance(error, Retry) and error.after is not None:
            return error.after
        if isinstance(route.backoff, Backoff):
            return route.backoff.after(failures, self._chance())
        with logging_errors(log, "retry_backoff failed, so the wait is %g s", MIN_RELEASE_DELAY):
            return seconds("the result of retry_backoff", route.backoff(failures, error))
        return MIN_RELEASE_DELAY

    def _expired(self, delivery: Delivery, envelope: Envelope) -> Settlement | None:
        """None unless the envelope's own expiry has passed."""
        if (late := seconds_late(envelope, self._clock())) is None:
            return None
        why = f"its ttl ended {late:.3f} s ago by this machine's clock"
        return Settlement(Action.ACK, delivery, error=why, is_expired=True)

    def _unrouted(self, delivery: Delivery, envelope: Envelope) -> Settlement | None:
        """None if it is to fail as a handler would."""
        if self._is_laravels_to_run(envelope.members):
            return self._release_unknown(delivery, "it is a native Laravel job")
        why = _unknown(envelope.job)
        match self._settings.on_unknown_urn:
            case UnknownUrnStrategy.DELETE:
                return Settlement(Action.ACK, delivery, error=why)
            case UnknownUrnStrategy.RELEASE:
                return self._release_unknown(delivery, why)
            case UnknownUrnStrategy.DEAD_LETTER:
                return self._record(delivery, "unknown_urn", envelope.attempts, why)
        return None

    def _release_unknown(self, delivery: Delivery, why: str) -> Settlement:
        delay = self._settings.unknown_urn_release_delay or MIN_RELEASE_DELAY
        return Settlement(Action.RELEASE, delivery, delay=delay, error=why)

    def _is_laravels_to_run(self, members: dict[str, Any] | None) -> bool:
        """Laravel's own jobs may share our queue. They are healthy, whatever their `data`."""
        if not members or "displayName" not in members or members.get("meta"):
            return False
        job, strategy = members.get("job"), self._settings.on_unknown_urn
        may_release = strategy in (UnknownUrnStrategy.FAIL, UnknownUrnStrategy.RELEASE)
        return may_release and isinstance(job, str) and job not in self._routes

    def _give_up(
        self,
        delivery: Delivery,
        reason: str,
        attempts: int,
        why: str,
        error: BaseException | None = None,
    ) -> Settlement:
        if not self._settings.dead_letter:
            return Settlement(Action.ACK, delivery, error=why)
        return self._record(delivery, reason, attempts, why, error)

    def _poison(self, delivery: Delivery, cause: str) -> Settlement:
        action = self._fate_of_unreadable(self._traits.unrecorded_poison)
        if action is not Action.DEAD_LETTER:
            return Settlement(action, delivery, error=f"poison: {cause}")
        attempts = delivery.attempts or delivery.min_attempts
        block = records.block("poison", self.queue, attempts, self._clock(), error=cause)
        body = self._rewritten(delivery, lambda: records.poison_record(delivery.body, block))
        copy = Outgoing(self.dead_letter_queue, b"", Summary(), delivery.headers, delivery.key)
        return self._dead_letter(delivery, copy, body, f"poison: {cause}")

    def _unsupported(self, delivery: Delivery, version: str) -> Settlement:
        why = f"schema version {bounded(version, 40)!r} is not supported"
        action = self._fate_of_unreadable(self._traits.unrecorded_version)
        if action is not Action.DEAD_LETTER:
            return Settlement(action, delivery, error=why)
        copy = Outgoing(self.dead_letter_queue, b"", Summary(), delivery.headers, delivery.key)
        return self._dead_letter(delivery, copy, delivery.body, why)

    def _fate_of_unreadable(self, unrecorded: Action) -> Action:
        strategy = self._settings.on_unknown_urn
        if strategy == UnknownUrnStrategy.DELETE and unrecorded is not Action.DEAD_LETTER:
            return Action.ACK
        if self._settings.dead_letter or strategy == UnknownUrnStrategy.DEAD_LETTER:
            return Action.DEAD_LETTER
        return unrecorded

    def _record(
        self,
        delivery: Delivery,
        reason: str,
        attempts: int,
        why: str,
        error: BaseException | None = None,
    ) -> Settlement:
        block = records.block(
            reason,
            self.queue,
            attempts,
            self._clock(),
            error=why,
            exception=None if error is None else type(error).__name__,
            traceback=None if error is None else format_traceback(error),
        )
        body = self._rewritten(delivery, lambda: records.failure_record(delivery.body, block))
        copy = self._copy(delivery, self.dead_letter_queue, b"", block["attempts"])
        return self._dead_letter(delivery, copy, body, why)

    def _dead_letter(
        self, delivery: Delivery, copy: Outgoing, record: bytes | None, why: str
    ) -> Settlement:
        copy.body = delivery.body if record is None else record
        if record is None and self._traits.headers:
            copy.headers = {**copy.headers, REASON_HEADER: bounded(why, 200)}
        return Settlement(Action.DEAD_LETTER, delivery, copy, error=why)

    def _rewritten(self, delivery: Delivery, rewrite: Callable[[], bytes]) -> bytes | None:
        """None if the result would be too large or is too deep to make."""
        limit = self._traits.max_message_bytes
        try:
            body = rewrite() if len(delivery.body) <= limit else delivery.body
        except RecursionError:
            return None
        return body if len(body) <= limit else None

    def _copy(self, delivery: Delivery, queue: str, body: bytes, attempts: int) -> Outgoing:
        # From the bytes, since the handler may have changed the decoded envelope.
        summary = summarize(delivery.body)
        summary.attempts = attempts
        return Outgoing(queue, body, summary, delivery.headers, delivery.key)


def _adopt_broker_count(envelope: Envelope, delivery: Delivery) -> None:
    stated = envelope.attempts if delivery.attempts is None else delivery.attempts
    attempts = max(stated, delivery.min_attempts)
    if attempts != envelope.attempts:
        envelope.attempts = attempts
        if envelope.members:
            envelope.members["attempts"] = attempts


def _earlier_failures(call: Call) -> int:
    if not (receives := call.delivery.min_attempts):
        return call.envelope.attempts
    # The broker counts from nothing, whatever the body had used before it was sent there.
    return (summarize(call.delivery.body).attempts or 0) + receives
