"""The layouts on Redis Cluster, whose key names keep each queue in one slot."""

import re

from babelqueue.backends.redis.cluster import slot_of
from babelqueue.exceptions import ConfigurationError
from babelqueue.transports.redis.layouts import Keys, LaravelLayout, Layout, ListLayout

_has_hash_tag = re.compile(r"[^{]*\{[^}]+\}").match


class _Tagged(Layout):
    """Puts the queue's name in braces, as Laravel does, unless it has a hash tag of its own."""

    def keys(self, queue: str) -> Keys:
        return super().keys(tagged(queue))  # type: ignore[safe-super]

    def ready_keys(self, queue: str) -> tuple[str, ...]:
        return super().ready_keys(tagged(queue))  # type: ignore[safe-super]

    def _name_in(self, written: str) -> str:
        return written[1:-1] if re.fullmatch(r"\{[^{}]+\}", written) else written

    def slot(self, key: str) -> int:
        return slot_of(key)


class ClusterListLayout(_Tagged, ListLayout):
    pass


class ClusterLaravelLayout(_Tagged, LaravelLayout):
    def __init__(self, prefix: str) -> None:
        if not _has_hash_tag(prefix + tagged("queue")):
            raise ConfigurationError(
                f"the key prefix {prefix!r} would scatter a queue over the cluster; remove the {{}}"
            )
        super().__init__(prefix)


def tagged(queue: str) -> str:
    if queue.startswith("}"):
        raise ConfigurationError(f"on a cluster, a queue's name cannot start with }}: {queue!r}")
    return queue if _has_hash_tag(queue) else f"{{{queue}}}"
