"""An app's options for its workers, checked once at start-up."""

import math
from enum import StrEnum

from msgspec import Struct

from babelqueue.core.validation import check_choice, check_count, check_flag
from babelqueue.exceptions import ConfigurationError


class UnknownUrnStrategy(StrEnum):
    """What becomes of a message whose URN has no handler."""

    FAIL = "fail"
    DELETE = "delete"
    RELEASE = "release"
    DEAD_LETTER = "dead_letter"


class Settings(Struct, frozen=True, kw_only=True):
    on_unknown_urn: str = UnknownUrnStrategy.FAIL
    max_attempts: int = 10
    dead_letter: bool = True
    empty_array_as_object: bool = False
    unknown_urn_release_delay: float = 0.0
    shutdown_timeout: float = 25.0
    concurrency: int = 1
    rate_limit: float | None = None
    breaker_failures: int | None = None
    breaker_pause: float = 30.0

    def __post_init__(self) -> None:
        check_choice("on_unknown_urn", self.on_unknown_urn, list(UnknownUrnStrategy))
        check_count("max_attempts", self.max_attempts)
        check_count("concurrency", self.concurrency)
        if self.breaker_failures is not None:
            check_count("breaker_failures", self.breaker_failures)
        rate = self.rate_limit
        if rate is not None and not (isinstance(rate, int | float) and 0 < rate < math.inf):
            raise ConfigurationError(f"rate_limit must be messages a second, above 0, not {rate!r}")
        check_flag("dead_letter", self.dead_letter)
        check_flag("empty_array_as_object", self.empty_array_as_object)
