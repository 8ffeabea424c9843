"""The SQS transport: its options, and what it refuses."""

from collections.abc import Mapping, Sequence
from typing import Any

from babelqueue.core.features import Feature, Traits
from babelqueue.core.messages import NO_HEADERS, Action, Outgoing
from babelqueue.core.validation import check_queue_name
from babelqueue.exceptions import ConfigurationError
from babelqueue.transports.base import Transport
from babelqueue.transports.consumer import Consumer
from babelqueue.transports.sqs import mapping
from babelqueue.transports.sqs.admin import SqsAdmin
from babelqueue.transports.sqs.consumer import SqsConsumer
from babelqueue.transports.sqs.sender import Sender
from babelqueue.transports.sqs.service import Service
from babelqueue.transports.sqs.settings import (
    FIFO_SUFFIX,
    MAX_WAIT_TIME,
    check_group,
    read_settings,
)

_USUAL_ATTRIBUTE_BYTES = 256


class SqsTransport(Transport):
    """Queues in Amazon SQS. Options in the URL win over arguments.

    `client`, a boto3 SQS client, is used as it is in place of the region and the endpoint.
    `queue_url_prefix` and `message_group_id` are the URL's `prefix` and `group_id`.
    """

    def __init__(
        self,
        url: str = "sqs://",
        *,
        client: Any = None,
        region: str | None = None,
        endpoint: str | None = None,
        queue_url_prefix: str | None = None,
        fifo: bool = False,
        message_group_id: str | None = None,
        wait_time: int = MAX_WAIT_TIME,
        visibility_timeout: int = 60,
        content_dedup: bool = False,
    ) -> None:
        super().__init__()
        self._settings = settings = read_settings(
            url,
            region,
            endpoint=endpoint,
            prefix=queue_url_prefix,
            fifo=fifo,
            group_id=message_group_id,
            wait_time=wait_time,
            visibility_timeout=visibility_timeout,
            content_dedup=content_dedup,
        )
        if client is not None and not hasattr(client, "receive_message"):
            raise ConfigurationError(f"client must be an SQS client, not {type(client).__name__}")
        if client is not None and settings.endpoint:
            raise ConfigurationError("a client has its own endpoint; give one or the other")
        self._service = Service(settings, client)
        self._sender = Sender(self._service)
        self.admin = SqsAdmin(self._service, self._sender)
        self.traits = Traits(
            name="SQS (FIFO)" if settings.fifo else "SQS (without fifo=1)",
            system="aws_sqs",
            renew_every=settings.visibility_timeout / 4,
            max_message_bytes=mapping.MAX_BYTES - _USUAL_ATTRIBUTE_BYTES,
            max_delay=0 if settings.fifo else mapping.MAX_DELAY,
            features=frozenset({Feature.ORDERED_KEYS} if settings.fifo else ()),
            counts_receives=True,
            unrecorded_poison=Action.LEAVE,
            unrecorded_version=Action.LEAVE,
        )

    def dead_letter_queue(self, queue: str, suffix: str | None = None) -> str:
        return self._suffixed(queue, suffix or "-dlq")

    def subscriber_queue(self, queue: str, subscriber: str) -> str:
        return self._suffixed(queue, f"-{subscriber}")

    def check(self, message: Outgoing) -> None:
        super().check(message)
        self._settings.name_of(message.queue)
        if message.key is not None:
            check_group("key", message.key.decode("latin-1"))
        mapping.check(message)

    def send(self, messages: Sequence[Outgoing]) -> None:
        self._sender.send(messages)

    def publish(
        self,
        queue: str,
        body: str | bytes,
        delay_seconds: float | None = None,
        *,
        headers: Mapping[str, str] = NO_HEADERS,
    ) -> None:
        self._send_raw(queue, body, 0 if delay_seconds is None else delay_seconds, headers)

    def open(self, queue: str) -> Consumer:
        self._settings.name_of(check_queue_name(queue))
        return SqsConsumer(self._service, self._sender, queue)

    def disconnect(self) -> None:
        self._service.close()

    def _suffixed(self, queue: str, suffix: str) -> str:
        stem = queue.removesuffix(FIFO_SUFFIX)
        # SQS allows no dots, so ".dlq" from a configuration for other brokers means "-dlq".
        return self._settings.name_of(stem + suffix.replace(".", "-") + queue.removeprefix(stem))
