"""An app's features that rest on the state store. It is made when the first of them is used."""

import inspect
import json
from collections.abc import Sequence
from typing import Any

from babelqueue.core.messages import Outgoing
from babelqueue.core.middleware import Middleware
from babelqueue.core.payloads import resolve
from babelqueue.core.routes import Route, Routes
from babelqueue.core.signatures import innermost
from babelqueue.jobs.debouncing import supersede_earlier
from babelqueue.jobs.store import JobStore
from babelqueue.jobs.tracking.publishing import record_in_transaction, record_queued
from babelqueue.jobs.tracking.results import Decode, result_decoder
from babelqueue.jobs.tracking.waiters import Waiters
from babelqueue.publishing.publisher import Publisher
from babelqueue.state.base import SqlWriting
from babelqueue.transports.direct import Work


class Features(Middleware):
    """As middleware, it tells the store of the messages that the app has published."""

    def __init__(self, store: JobStore, publisher: Publisher, routes: Routes) -> None:
        self.store = store
        self.waiters = Waiters(store)
        self._publisher = publisher
        self._routes = routes
        self._decoders: dict[Route | None, Decode] = {None: json.loads}

    def confirmed(self, messages: Sequence[Outgoing]) -> None:
        if tracked := [each for each in messages if self.is_tracked(each)]:
            record_queued(self.store, tracked, has_subscribers=bool(self._publisher.fan_out))
        if debounced := [it for it in messages if it.job_options and it.job_options.debounce_key]:
            supersede_earlier(self.store, debounced)

    def inserted(self, messages: Sequence[Outgoing]) -> Work[None]:
        """Those that a caller's open transaction has written to the broker's database."""
        state, backend = self.store.state, self._publisher.transport.backend
        tracked = [each for each in messages if self.is_tracked(each)]
        if tracked and backend and isinstance(state, SqlWriting) and state.is_on(backend):
            has_subscribers = bool(self._publisher.fan_out)
            yield from record_in_transaction(self.store, state, tracked, has_subscribers)

    def is_tracked(self, message: Outgoing) -> bool:
        if message.job_options and message.job_options.track is not None:
            return message.job_options.track
        route = self._routes.get(message.summary.urn)
        return route is not None and route.is_tracked

    def result_decoder(self, urn: str) -> Decode:
        """For the type that this app's handler returns; plain JSON if it has none."""
        route = self._routes.get(urn)
        if route not in self._decoders:
            assert route
            self._decoders[route] = result_decoder(_return_type(route))
        return self._decoders[route]


def _return_type(route: Route) -> Any:
    function = innermost(route.innermost.handler)
    annotation = inspect.signature(function).return_annotation
    try:
        return Any if annotation is inspect.Signature.empty else resolve(function, annotation)
    except NameError as error:
        raise TypeError(str(error)) from None
