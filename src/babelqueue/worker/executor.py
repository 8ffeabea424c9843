"""Where handlers run. The pumps offer it deliveries, and take the results from their buffers."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from babelqueue.worker.buffer import Buffer
from babelqueue.worker.monitoring.activity import Slot
from babelqueue.worker.prefetch import Pace


class Executor(ABC):
    """Each subclass has its own loop over deliveries: sharing one would cost a call for each."""

    def __init__(
        self,
        concurrency: int,
        pace: Pace,
        slots: set[Slot],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self._concurrency = concurrency
        self._pace = pace
        self._slots = slots
        self._on_error = on_error
        self._prepare()

    @abstractmethod
    def offer(self, buffer: Buffer, count: int) -> None:
        """`buffer` has that many more deliveries to take. Any thread may call it."""

    @abstractmethod
    def close(self) -> None:
        """Have `run` return. Any thread may call it."""

    @abstractmethod
    def _prepare(self) -> None: ...
