"""A transport whose queues are rows of a database."""

from abc import abstractmethod
from collections.abc import Sequence

from babelqueue.core.features import Feature, Traits
from babelqueue.core.messages import Action, Duplicates, Outgoing
from babelqueue.exceptions import BusyError, PublishError, TransportError
from babelqueue.transports.base import Transport


class SqlTransport(Transport):
    def __init__(self, name: str, system: str, lease: float) -> None:
        super().__init__()
        self.traits = Traits(
            name=name,
            system=system,
            renew_every=lease / 3,
            features=frozenset(Feature),
            unrecorded_poison=Action.DEAD_LETTER,
        )

    def send(self, messages: Sequence[Outgoing]) -> Duplicates:
        try:
            return self._commit(messages)
        except BusyError:
            raise
        except TransportError as error:
            raise PublishError(str(error), range(len(messages))) from error.__cause__

    def size(self, queue: str) -> int:
        """How many messages are waiting, delayed ones included."""
        counts = self.admin.count(queue)
        return (counts.ready or 0) + (counts.delayed or 0)

    @abstractmethod
    def _commit(self, messages: Sequence[Outgoing]) -> Duplicates:
        """Insert all of them or none."""
