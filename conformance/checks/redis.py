"""Checks that drive the Redis transport on a live server, with a pinned clock."""

import math
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from babelqueue import BabelQueueError
from babelqueue.core.messages import Action, Delivery, Outgoing, Settlement
from babelqueue.envelope.summary import summarize
from babelqueue.redis_transport import RedisTransport
from conformance.case import Case, Failed, Fields, compare
from conformance.checks.worker import bodies_in, consume, worker_options
from conformance.live_redis import LiveRedis
from conformance.values import body_of

_TOKEN = re.compile(rb"^[0-9a-f]{32}:")


def payload_identity(server: LiveRedis, case: Case) -> None:
    body = case.body()
    with _case_queue(server, {}) as case_queue:
        case_queue.transport.publish(case_queue.queue, body)
        compare("the stored value", [body.decode()], case_queue.read("<q>"))
        compare(
            "the reserved body", [body.decode()], bodies_in(case_queue.transport, case_queue.queue)
        )


def steps(server: LiveRedis, case: Case) -> None:
    script = case.take("steps")
    if not any({"keys", "expect"} & step.keys() for step in script):
        raise Failed("the case expects nothing")
    with _case_queue(server, case.take("transport", {})) as case_queue:
        for number, members in enumerate(script, 1):
            step = Fields(members)
            try:
                case_queue.run_step(step)
                step.refuse_unread()
            except Failed as failure:
                raise Failed(f"step {number}: {failure}") from None


class _CaseQueue:
    """A queue that nobody else uses, which a case calls `<q>`."""

    def __init__(self, server: LiveRedis, options: Mapping[str, Any]) -> None:
        self.client: Any = server.client()
        self.queue = f"conformance-{uuid.uuid4().hex}"
        self.now = 1000.0
        self.transport = RedisTransport(
            "redis://", client=self.client, clock=lambda: self.now, **options
        )
        self.consumer = self.transport.open(self.queue)
        self._held: dict[str, Delivery] = {}

    def run_step(self, step: Fields) -> None:
        self.now = step.take("clock", self.now)
        for key, content in step.take("seed", {}).items():
            self._seed(key.replace("<q>", self.queue), content)
        seen = self._act(step)
        if "expect" in step:
            step.observe(**seen)
        elif seen.get("refused"):
            raise Failed(f"the transport refused: {seen['error']}")
        for key, expected in step.take("keys", {}).items():
            compare(key, expected, self.read(key))

    def read(self, key: str) -> list[Any]:
        """A list's values, or a sorted set's `[member, score]` pairs with tokens masked."""
        key = key.replace("<q>", self.queue)
        if self.client.type(key) != b"zset":
            return list(self.client.lrange(key, 0, -1))
        scored = self.client.zrange(key, 0, -1, withscores=True)
        masked = sorted((score, _TOKEN.sub(b"<token>:", member)) for member, score in scored)
        return [[member, _as_written(score)] for score, member in masked]

    def _seed(self, key: str, content: list[Any]) -> None:
        for entry in content:
            if isinstance(entry, list):
                self.client.zadd(key, {body_of(entry[0]): entry[1]})
            else:
                self.client.rpush(key, body_of(entry))

    def _act(self, step: Fields) -> dict[str, Any]:
        if "publish" in step:
            return self._publish(step)
        if "reserve" in step:
            return self._reserve(step.take("reserve"))
        if "work" in step:
            worker = Fields(step.take("work"))
            seen = consume(self.transport, self.queue, **worker_options(worker))
            worker.refuse_unread()
            return seen
        if "settle" in step:
            return self._settle(step)
        return {}

    def _publish(self, step: Fields) -> dict[str, Any]:
        body = body_of(step.take("publish"))
        try:
            if "delay" in step:
                self.transport.publish_delayed(self.queue, body, step.take("delay"))
            else:
                self.transport.publish(self.queue, body, headers=step.take("headers", {}))
        except BabelQueueError as error:
            return {"refused": True, "error": str(error)}
        return {"refused": False}

    def _reserve(self, name: str) -> dict[str, Any]:
        for delivery in self.consumer.reserve(1, 0):
            self._held[name] = delivery
            return {"body": delivery.body, "headers": dict(delivery.headers)}
        return {"body": None}

    def _settle(self, step: Fields) -> dict[str, Any]:
        action, delay = Action(step.take("as")), step.take("delay", 0)
        settlement = Settlement(action, self._held[step.take("settle")], delay=delay)
        if "copy" in step:
            body = body_of(step.take("copy"))
            dead = action is Action.DEAD_LETTER
            queue = self.transport.dead_letter_queue(self.queue) if dead else self.queue
            settlement.copy = Outgoing(queue, body, summarize(body), delay=delay)
        return {"late": bool(self.consumer.settle([settlement]))}


@contextmanager
def _case_queue(server: LiveRedis, options: Mapping[str, Any]) -> Iterator[_CaseQueue]:
    case_queue = _CaseQueue(server, options)
    try:
        with case_queue.transport, closing(case_queue.consumer):
            yield case_queue
    finally:
        for key in case_queue.client.scan_iter(f"*{case_queue.queue}*", count=10_000):
            case_queue.client.delete(key)


def _as_written(score: float) -> float | str:
    if math.isinf(score):
        return "+inf"
    return int(score) if score.is_integer() else score
