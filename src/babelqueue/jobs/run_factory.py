"""Makes the `Run` of a delivery: when its turn comes, or earlier if it has been prefetched."""

import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from babelqueue.core.context import Call
from babelqueue.core.limits import Limit
from babelqueue.core.messages import Delivery
from babelqueue.core.routes import ReceiveRoute, Route, Routes
from babelqueue.envelope.extensions import extensions_of
from babelqueue.envelope.reading import Envelope, read, read_without_data
from babelqueue.envelope.text import well_formed
from babelqueue.jobs import debouncing
from babelqueue.jobs.batches.records import member_in
from babelqueue.jobs.limits.limiter import MAX_PARKED_BODY, keys_of, limit_key
from babelqueue.jobs.runs import Run, new_holder
from babelqueue.jobs.tracking.records import job_key
from babelqueue.state.base import Key

_MOST_LOOKED_AHEAD = 1_000
_LARGEST_LOOKED_AHEAD = 2**18
"""Beside the time that a larger message takes, a round trip of its own is small."""
_LARGEST_KEPT_DECODED = 2_000
"""Keeping larger payloads decoded costs more, in memory and garbage collection, than it saves."""
_ATTEMPTS_AT_THE_END = re.compile(rb'"attempts": ?\d+}\Z')
_NO_EXTENSIONS: Mapping[str, Any] = {}


class RunFactory:
    def __init__(self, routes: Routes, decrypt: Any) -> None:
        self._routes = routes
        self._decrypt = decrypt

    def make(
        self, route: Route | None, envelope: Envelope, delivery: Delivery, queue: str
    ) -> Run | None:
        """None if the delivery has no use for the state store."""
        meta = envelope.meta
        extensions = extensions_of(meta) if "ext" in meta else _NO_EXTENSIONS
        if isinstance(route, ReceiveRoute):
            is_tracked = bool((own := self._routes.get(envelope.job)) and own.is_tracked)
        else:
            is_tracked = route is None or route.is_tracked
        is_tracked |= extensions.get("track") is True
        if not (is_tracked or extensions or (route and route.limits)):
            return None
        message_id, created_at = meta.get("id") or "", meta.get("created_at") or 0
        attempt = envelope.attempts + 1
        urn = envelope.job if envelope.job.isascii() else well_formed(envelope.job)
        run = Run(route, queue, urn, message_id, created_at, attempt, delivery.lapses, new_holder())
        if is_tracked and message_id:
            run.is_tracked, run.key = True, job_key(message_id, meta.get("subscriber"))
            run.checksum = _checksum_of(delivery.body)
        if extensions:
            run.member = member_in(extensions)
            if isinstance(extensions.get("debounce"), str):
                run.superseded_key = debouncing.superseded_key(queue, message_id, created_at)
        if run.superseded_key or (route and route.limits):
            run.limits = None
        elif not (run.is_tracked or run.member):
            return None
        # The state thread and a handler's may both get here, and must then agree on one.
        delivery.run = delivery.run or run
        agreed: Run = delivery.run
        return agreed

    def for_failure(self, delivery: Delivery, queue: str, call: Call | None) -> Run | None:
        """For a delivery that failed before it had a run."""
        envelope = call.envelope if call else read(delivery.body, True)
        if not isinstance(envelope, Envelope):
            return None
        return self.make(self._routes.get(envelope.job), envelope, delivery, queue)

    def upcoming(self, call: Call) -> list[Run]:
        """The runs that will start after this call.

        It is called on the state thread, while handlers' threads may be taking the same deliveries.
        """
        upcoming = call.scope.upcoming(call.delivery) if call.scope.upcoming else ()
        runs = [each.run or self._make_ahead(each, call) for each in upcoming[:_MOST_LOOKED_AHEAD]]
        return [run for run in runs if run and not run.started_at]

    def _make_ahead(self, delivery: Delivery, asking: Call) -> Run | None:
        if delivery.envelope or len(delivery.body) > _LARGEST_LOOKED_AHEAD:
            return None
        is_small = len(delivery.body) <= _LARGEST_KEPT_DECODED
        envelope = read(delivery.body) if is_small else read_without_data(delivery.body)
        if not isinstance(envelope, Envelope):
            return None
        if is_small:
            delivery.envelope = envelope
        if not (route := self._routes.get(envelope.job) or self._routes.catch_all):
            return None
        run = self.make(route, envelope, delivery, asking.session.queue)
        if run and run.limits is None:
            needs_data = not is_small and any(limit.key for limit in route.limits)
            if needs_data and not isinstance(envelope := read(delivery.body), Envelope):
                return run
            call = Call(route, envelope, delivery, asking.session, asking.scope)
            run.may_park = may_park(call)
            with suppress(BaseException):  # It is raised again when the job's turn comes.
                data = envelope.data
                if self._decrypt and (is_small or needs_data):
                    data = self._decrypt(call, data)
                run.limits = limits_of(run, envelope, data)
        return run


def _checksum_of(body: bytes) -> int:
    """Without the count of attempts, so that a message and its retries are known as one job."""
    attempts = _ATTEMPTS_AT_THE_END.search(body, len(body) - 32)
    return zlib.crc32(body[: attempts.start()] if attempts else body)


def limits_of(run: Run, envelope: Envelope, data: dict[str, Any]) -> list[tuple[Limit, Key]]:
    """Calls the user's key functions."""
    keys = keys_of(run.route.limits, data) if run.route else []
    if run.superseded_key:
        value = f"{run.queue}\0{run.urn}\0{extensions_of(envelope.meta)['debounce']}"
        keys.insert(0, (debouncing.ONE_AT_A_TIME, limit_key(debouncing.ONE_AT_A_TIME, value)))
    return keys


def may_park(call: Call) -> bool:
    """A keyed message goes back with those behind it, so that their order is kept."""
    delivery, is_in_a_worker = call.delivery, call.scope.upcoming is not None
    return is_in_a_worker and delivery.key is None and len(delivery.body) <= MAX_PARKED_BODY
