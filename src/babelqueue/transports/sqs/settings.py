"""The transport's options, checked, and the names of its queues."""

import re
from typing import Any

from msgspec import Struct

from babelqueue.core.urls import UrlOptions, flag
from babelqueue.exceptions import ConfigurationError

MAX_VISIBILITY = 43_200
MAX_WAIT_TIME = 20
FIFO_SUFFIX = ".fifo"
FIFO_ID = re.compile(r"[!-~]{1,128}")
"""What SQS accepts as a group or deduplication id."""

_WEB_ADDRESS = re.compile(r"https?://([A-Za-z0-9.-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?(/\S*)?")
_QUEUE_NAME = re.compile(r"(?=.{1,80}$)[\w-]+(\.fifo)?", re.ASCII)
_URL_OPTIONS: dict[str, Any] = {
    "endpoint": str,
    "prefix": str,
    "fifo": flag,
    "group_id": str,
    "wait_time": int,
    "visibility_timeout": int,
    "content_dedup": flag,
}


class Settings(Struct, frozen=True, kw_only=True):
    region: str | None
    endpoint: str | None
    prefix: str | None
    fifo: bool
    group_id: str | None
    wait_time: int
    visibility_timeout: int
    content_dedup: bool

    def __post_init__(self) -> None:
        if self.region and not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", str(self.region)):
            raise ConfigurationError(
                "an SQS URL looks like sqs://eu-west-1; credentials come from where boto3 finds "
                "them, and another server is named with ?endpoint="
            )
        for name, address in (("endpoint", self.endpoint), ("prefix", self.prefix)):
            if address is not None and not _WEB_ADDRESS.fullmatch(str(address)):
                raise ConfigurationError(f"{name} must be an http(s) URL without credentials")
        _check_seconds("wait_time", self.wait_time, 0, MAX_WAIT_TIME)
        _check_seconds("visibility_timeout", self.visibility_timeout, 1, MAX_VISIBILITY)
        if not self.fifo and (self.group_id is not None or self.content_dedup):
            raise ConfigurationError("group_id and content_dedup are for FIFO queues; add fifo=1")
        if self.group_id is not None:
            check_group("group_id", self.group_id)

    def name_of(self, queue: str) -> str:
        """The name at SQS, which on FIFO ends in .fifo whether or not `queue` does."""
        name = queue.removesuffix(FIFO_SUFFIX) + FIFO_SUFFIX if self.fifo else queue
        if not _QUEUE_NAME.fullmatch(name):
            raise ConfigurationError(
                f"SQS cannot have a queue named {name!r}; "
                "use at most 80 letters, digits, hyphens and underscores"
            )
        if name.endswith(FIFO_SUFFIX) and not self.fifo:
            raise ConfigurationError(f"{name!r} is a FIFO queue; add fifo=1 to the URL")
        return name


def read_settings(url: str, region: str | None, **arguments: Any) -> Settings:
    """Options in the URL win over arguments."""
    query = UrlOptions(url)
    if not query.base.startswith("sqs://"):
        raise ConfigurationError("an SQS URL must start with sqs://")
    options = {name: query.take(name, read, arguments[name]) for name, read in _URL_OPTIONS.items()}
    settings = Settings(region=query.base.removeprefix("sqs://").rstrip("/") or region, **options)
    query.refuse_the_rest(", ".join(_URL_OPTIONS))
    return settings


def check_group(name: str, group: str) -> None:
    if not isinstance(group, str) or not FIFO_ID.fullmatch(group):
        raise ConfigurationError(
            f"on SQS, {name} must be 1 to 128 ASCII letters, digits or punctuation marks"
        )


def _check_seconds(name: str, value: int, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ConfigurationError(
            f"{name} must be whole seconds from {least} to {most:,}, not {value!r}"
        )
