"""The app's `publishing` hooks, as they apply to a schedule's messages."""

import json
import logging

from babelqueue.core.hooks import DraftHook
from babelqueue.core.messages import Outgoing
from babelqueue.core.middleware import Chain, Draft, Encode, Middleware
from babelqueue.jobs.schedules.records import Definition

log = logging.getLogger("babelqueue.schedules")


def chain_for(definition: Definition, middlewares: Chain) -> Chain:
    chain = Chain()
    for each in middlewares.members:
        chain.add(_TickHook(each, definition) if isinstance(each, DraftHook) else each)
    return chain


class _TickHook(Middleware):
    """A hook that needs a request would raise on every tick, and so stop the schedule for good."""

    def __init__(self, hook: DraftHook, definition: Definition) -> None:
        self._hook = hook
        self._definition = definition

    def publishing(self, draft: Draft, encode: Encode) -> list[Outgoing]:
        try:
            # The draft's own payload is still JSON text, so that no number is rounded.
            self._hook.apply(draft, json.loads(self._definition.data))
        except Exception:
            text = "a publishing hook failed on schedule %r, whose message is sent without it"
            log.warning(text, self._definition.name, exc_info=True)
        return encode(draft)
