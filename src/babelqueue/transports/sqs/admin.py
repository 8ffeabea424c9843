"""Counts the messages of SQS queues, and creates the queues."""

import json
import time

from babelqueue.core.validation import check_queue_name
from babelqueue.transports.admin import Admin, Counts, Resource, Scan
from babelqueue.transports.sqs.scan import SqsScan
from babelqueue.transports.sqs.sender import Sender
from babelqueue.transports.sqs.service import RefusedError, Service

MAX_RECEIVE_COUNT = 1_000
"""The most that SQS allows, since retries and releases count too."""
NEW_QUEUE_SECONDS = 1.0
"""AWS requires this wait between creating a queue and using it."""
_LONGEST_RETENTION = 14 * 24 * 3600
_COUNTS = [f"ApproximateNumberOfMessages{state}" for state in ("", "Delayed", "NotVisible")]


class SqsAdmin(Admin):
    def __init__(self, service: Service, sender: Sender) -> None:
        self._service = service
        self._sender = sender
        self._settings = service.settings

    def count(self, queue: str) -> Counts:
        attributes = self._attributes(queue)
        return Counts(*(int(attributes[name]) for name in _COUNTS))

    def scan(self, queue: str, wait: float = 1.0) -> Scan:
        return SqsScan(self._service, self._sender, check_queue_name(queue), wait)

    def setup(self, queue: str, dead_letter_queue: str, *, dry_run: bool = False) -> list[Resource]:
        """Queues that exist keep their settings, and their redrive policy if they have one."""
        name_of = self._settings.name_of
        work, dead = self._find(queue), self._find(dead_letter_queue)
        has_policy = bool(work.get("RedrivePolicy"))
        if not dry_run:
            if not dead:
                self._create(dead_letter_queue)
            if not work:
                self._create(queue)
            if not (dead and work):
                time.sleep(NEW_QUEUE_SECONDS)
            if not has_policy:
                self._redrive(queue, dead_letter_queue)
        return [
            Resource("queue", name_of(queue), bool(work)),
            Resource("queue", name_of(dead_letter_queue), bool(dead)),
            Resource("redrive policy", name_of(queue), has_policy),
        ]

    def _attributes(self, queue: str) -> dict[str, str]:
        answer = self._service.call("get_queue_attributes", queue, AttributeNames=["All"])
        return dict(answer["Attributes"])

    def _find(self, queue: str) -> dict[str, str]:
        try:
            return self._attributes(queue)
        except RefusedError as error:
            if error.is_missing:
                return {}
            raise

    def _create(self, queue: str) -> None:
        attributes = {"MessageRetentionPeriod": str(_LONGEST_RETENTION)}
        if self._settings.fifo:
            attributes["FifoQueue"] = "true"
        if self._settings.content_dedup:
            attributes["ContentBasedDeduplication"] = "true"
        self._service.create(queue, attributes)

    def _redrive(self, queue: str, dead_letter_queue: str) -> None:
        target = self._attributes(dead_letter_queue)["QueueArn"]
        policy = json.dumps({"deadLetterTargetArn": target, "maxReceiveCount": MAX_RECEIVE_COUNT})
        self._service.call("set_queue_attributes", queue, Attributes={"RedrivePolicy": policy})
