"""What pages and actions are given, and what a page gives back."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict, TypeVar

from babelqueue.admin import browsing
from babelqueue.admin.health import Limits
from babelqueue.admin.jobs import BatchStatus
from babelqueue.admin.overview import Overview, read_overview, shared_dead_letter_queues
from babelqueue.admin.queues import KnownQueue, existing_queues
from babelqueue.admin.reading import STEP_SECONDS, Cost
from babelqueue.admin.views import DeadLetterView
from babelqueue.app import BabelQueue
from babelqueue.core.validation import check_queue_name
from babelqueue.exceptions import BabelQueueError
from babelqueue.state.base import StoreRefusedError
from babelqueue.web.access import Access
from babelqueue.web.cache import FRESH_FOR, PATIENCE, Cache, Read
from babelqueue.web.formatting import without_passwords
from babelqueue.web.operations import Operations
from babelqueue.web.requests import HttpError, Request

T = TypeVar("T")

REFRESH_MS = 2_000
QUICK_REFRESH_MS = 150
_COSTLY_STEP_SECONDS = 5.0
_COSTLY_PATIENCE = 25.0


class Options(TypedDict, total=False):
    queues: Sequence[str]
    """Show only these. By default, all that are known."""
    hide_payloads: bool
    limits: Limits
    """Past these, a queue is shown as degraded."""


@dataclass
class View:
    template: str
    values: dict[str, Any]
    refresh_ms: int | None = REFRESH_MS
    is_working: bool = False
    """The page is not finished, so it is refreshed even if its reader has frozen the others."""
    read: float | None = None
    """How many messages a search or a grouping has read; infinity once it has ended."""
    status: int = 200
    is_counting: bool = False
    """The counts are not in yet."""

    def wait_for_counts(self) -> None:
        self.is_counting = self.is_working = True
        self.refresh_ms = QUICK_REFRESH_MS


@dataclass
class Context:
    request: Request
    access: Access
    app: BabelQueue
    cache: Cache
    operations: Operations
    queues: tuple[str, ...]
    hide_payloads: bool
    limits: Limits
    has_asked_to_look: bool = False
    store_errors: list[BabelQueueError] = field(default_factory=list)

    @property
    def has_store(self) -> bool:
        return self.app.features.optional_state() is not None

    @property
    def patience(self) -> float:
        return _COSTLY_PATIENCE if self.has_asked_to_look else PATIENCE

    @property
    def step_seconds(self) -> float:
        return _COSTLY_STEP_SECONDS if self.has_asked_to_look else STEP_SECONDS

    def from_store(
        self, key: Hashable, load: Callable[[], T], fresh_for: float = FRESH_FOR
    ) -> Callable[[], T | None]:
        """Starts a read that the page can do without. Call the result to wait for it."""
        read = self.cache.read(key, load, fresh_for) if self.has_store else None

        def wait() -> T | None:
            try:
                return read.value() if read else None
            except StoreRefusedError:
                return None
            except BabelQueueError as error:
                self.store_errors.append(error)
                return None

        return wait

    def known_queues(self, named: tuple[str, ...]) -> list[KnownQueue]:
        """With no names, all of them. Redis is searched for more at each refresh."""
        read = self.cache.read(
            ("queues", named), lambda: existing_queues(self.app, named, STEP_SECONDS / 2)
        )
        return read.value(self.patience)

    def known_queue(self, name: str) -> KnownQueue:
        return self.known_queues((self.check_queue(name),))[0]

    def app_for(self, queue: KnownQueue) -> BabelQueue:
        """For reading and changing the queue's messages, as far as this dashboard may."""
        # An error's text often quotes the payload.
        redact = (lambda error: "") if self.hide_payloads else without_passwords
        return DeadLetterView(self.app, queue.dead_letter_queue, self.queues, redact)

    def shared_dead_letter_queues(self, named: tuple[str, ...]) -> dict[str, str]:
        """A queue that is not shown may share one too, and a broker may not list those named."""
        known = [queue for names in {(), self.queues, named} for queue in self.known_queues(names)]
        return shared_dead_letter_queues(known)

    def overview_of(self, queues: list[KnownQueue]) -> Read[Overview]:
        key = "overview", *((queue.name, queue.is_paused) for queue in queues)
        return self.cache.read(key, lambda: read_overview(self.app, queues, self.limits))

    def shows(self, queue: str) -> bool:
        return not self.queues or queue in self.queues

    def shows_batch(self, batch: BatchStatus) -> bool:
        return not self.queues or bool(batch.queues and all(map(self.shows, batch.queues)))

    def check_queue(self, queue: str) -> str:
        if not self.shows(check_queue_name(queue)):
            raise HttpError(404, "This dashboard does not show that queue")
        return queue

    def unasked_cost(self, state: str) -> Cost | None:
        """What a look would cost, if it is not free and nobody has asked for it."""
        cost = browsing.cost_of_looking(self.app, state)
        return None if cost is Cost.FREE or self.has_asked_to_look else cost
