"""Requests to SQS: the clients, the queues' URLs, and errors that are safe to show."""

import ssl
import threading
from typing import Any

import boto3
import botocore.httpsession
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoRegionError

from babelqueue.core.forks import reset_after_fork
from babelqueue.exceptions import ConfigurationError, TransportError
from babelqueue.transports.sqs.settings import Settings

TIMEOUT = 5
_MISSING = ("AWS.SimpleQueueService.NonExistentQueue", "QueueDoesNotExist")


class RefusedError(TransportError):
    """SQS answered, and said no. Its own words are left out, since they can quote a body."""

    def __init__(self, operation: str, name: str, code: str, is_our_fault: bool = False) -> None:
        self.code = code
        self.is_our_fault = is_our_fault
        self.is_missing = code in _MISSING
        text = f"SQS refused {operation} on {name!r}: {code}"
        if self.is_missing:
            text = (
                f"the SQS queue {name!r} does not exist, or these credentials have no access to "
                "it; check the region, the account and the permissions, or create it with "
                "`babelqueue setup --url URL --queue NAME`"
            )
        elif code.lower().startswith("kms") and "AccessDenied" in code:
            text += "; allow kms:Decrypt, and kms:GenerateDataKey to send, on that queue's KMS key"
        elif code.startswith("AccessDenied"):
            action = operation.removesuffix("_batch").title().replace("_", "")
            text += f"; allow sqs:{action} on that queue"
        super().__init__(text)


class Service:
    _session: boto3.Session | None

    def __init__(self, settings: Settings, client: Any) -> None:
        self.settings = settings
        self._given_client = client
        self._urls: dict[str, str] = {}
        self._forget_clients()
        reset_after_fork(self._forget_clients)

    def call(self, operation: str, queue: str, **parameters: Any) -> Any:
        name = self.settings.name_of(queue)
        return self._request(operation, name, QueueUrl=self._url_of(name), **parameters)

    def count_visible(self, queue: str) -> int:
        """0 if SQS will not say, since neither a worker nor a scan needs permission to count."""
        name = "ApproximateNumberOfMessages"
        try:
            answer = self.call("get_queue_attributes", queue, AttributeNames=[name])
        except RefusedError as error:
            if error.code.startswith("AccessDenied"):
                return 0
            raise
        return int(answer["Attributes"][name])

    def receive(self, queue: str, most: int, wait: int, lease: int) -> list[Any]:
        answer = self.call(
            "receive_message",
            queue,
            MaxNumberOfMessages=most,
            WaitTimeSeconds=wait,
            VisibilityTimeout=lease,
            MessageAttributeNames=["All"],
            MessageSystemAttributeNames=["All"],
        )
        return list(answer.get("Messages", ()))

    def create(self, queue: str, attributes: dict[str, str]) -> None:
        name = self.settings.name_of(queue)
        self._request("create_queue", name, QueueName=name, Attributes=attributes)

    def close(self) -> None:
        with self._lock():
            while self._clients:
                self._clients.popitem()[1].close()

    def _url_of(self, name: str) -> str:
        if self.settings.prefix:
            return f"{self.settings.prefix.rstrip('/')}/{name}"
        if name not in self._urls:
            self._urls[name] = self._request("get_queue_url", name, QueueName=name)["QueueUrl"]
        return self._urls[name]

    def _request(self, operation: str, name: str, **parameters: Any) -> Any:
        try:
            client = self._given_client or self._client(parameters.get("WaitTimeSeconds", 0) > 1)
            return getattr(client, operation)(**parameters)
        except ClientError as error:
            code = error.response.get("Error", {}).get("Code", "no reason given")
            raise RefusedError(operation, name, code) from None
        except NoRegionError:
            raise ConfigurationError("SQS needs a region, as in sqs://eu-west-1") from None
        except BotoCoreError as error:
            raise TransportError(f"{operation} on the SQS queue {name!r} failed: {error}") from None

    def _client(self, for_long_polls: bool) -> Any:
        """botocore has one timeout for each client, and only long polls may be slow."""
        settings = self.settings
        with self._lock():
            if for_long_polls not in self._clients:
                config = Config(
                    connect_timeout=TIMEOUT,
                    read_timeout=TIMEOUT + for_long_polls * settings.wait_time,
                    retries={"mode": "standard", "total_max_attempts": 2},
                    max_pool_connections=64,
                    parameter_validation=False,
                )
                # botocore keeps the class that it imported. If gevent has patched ssl since, as
                # under `gunicorn --preload`, that class recurses without end.
                vars(botocore.httpsession)["SSLContext"] = ssl.SSLContext
                self._session = self._session or boto3.Session()
                self._clients[for_long_polls] = self._session.client(
                    "sqs", settings.region, endpoint_url=settings.endpoint, config=config
                )
            return self._clients[for_long_polls]

    def _lock(self) -> threading.Lock:
        """Made on first use, since gevent patches a gunicorn worker only after the fork.

        An unpatched lock would stop every greenlet while its holder waits for credentials.
        """
        return self._locks.setdefault("clients", threading.Lock())

    def _forget_clients(self) -> None:
        self._locks: dict[str, threading.Lock] = {}
        self._session = None
        self._clients: dict[bool, Any] = {}
