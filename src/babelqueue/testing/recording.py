"""What an app published during a test."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
from msgspec import Struct

from babelqueue.app import BabelQueue
from babelqueue.core.messages import Duplicates, Outgoing
from babelqueue.core.middleware import Middleware
from babelqueue.envelope import writing


class Published(Struct, frozen=True, kw_only=True):
    urn: str
    data: dict[str, Any]
    """As a consumer decodes it."""
    queue: str
    id: str
    trace_id: str
    meta: dict[str, Any]
    headers: dict[str, str]
    key: bytes | None
    delay: float


class Recording(list[Published]):
    def assert_published(
        self, urn: str, data: object = None, *, queue: str | None = None
    ) -> Published:
        """Return the one message that matches, or fail with a list of what there is.

        `data` is anything that `publish` takes, and is compared as a consumer would decode it.
        """
        __tracebackhide__ = True
        if data is not None:
            data = msgspec.json.decode(writing.serialise({"data": writing.as_object(data)}))["data"]
        on_queue = [message for message in self if queue in (None, message.queue)]
        found = [each for each in on_queue if each.urn == urn and data in (None, each.data)]
        if len(found) != 1:
            lines = [f"{each.urn!r} to {each.queue!r}: {each.data!r}" for each in self]
            raise AssertionError(
                f"{len(found)} messages match {urn!r}, not 1. Published:\n  "
                + "\n  ".join(lines or ["nothing"])
            )
        return found[0]


@contextmanager
def record(app: BabelQueue) -> Iterator[Recording]:
    """Gives a list of each message that the broker confirms for `app` during the block."""
    recorder = _Recorder()
    app.middlewares.add(recorder)
    try:
        yield recorder.recording
    finally:
        app.middlewares.remove(recorder)


class _Recorder(Middleware):
    def __init__(self) -> None:
        self.recording = Recording()

    def published(
        self, messages: Sequence[Outgoing], duplicates: Duplicates, error: BaseException | None
    ) -> None:
        if error is None:
            self.recording.extend(
                [_published(each) for at, each in enumerate(messages) if at not in duplicates]
            )


def _published(message: Outgoing) -> Published:
    envelope, summary = msgspec.json.decode(message.body), message.summary
    return Published(
        urn=summary.urn,
        data=envelope["data"],
        queue=message.queue,
        id=summary.id,
        trace_id=summary.trace_id,
        meta=envelope["meta"],
        headers=dict(message.headers),
        key=message.key,
        delay=message.delay,
    )
