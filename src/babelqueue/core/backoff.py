"""How long to wait after a failure: of a message, or of something that we depend on."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypedDict

from msgspec import Struct

from babelqueue.core.validation import check_choice
from babelqueue.exceptions import ConfigurationError, seconds

BackoffFunction = Callable[[int, BaseException], float | timedelta]
"""The wait after a number of failures, of which the last was this error."""

_JITTER = {"none": 0.0, "partial": 0.25, "full": 1.0}
"""The largest share of a wait that chance takes off it."""
_YEAR = 365 * 24 * 3600.0


class BackoffOptions(TypedDict, total=False):
    """As an app or a handler gives them. None is the same as leaving one out."""

    retry_backoff: float | timedelta | BackoffFunction | None
    retry_backoff_multiplier: float | None
    retry_backoff_max: float | timedelta | None
    retry_jitter: str | None


class Backoff(Struct, frozen=True):
    first: float
    multiplier: float = 1.0
    cap: float = 0.0
    """0 means a year."""
    jitter: str = "none"

    def __post_init__(self) -> None:
        check_choice("retry_jitter", self.jitter, tuple(_JITTER))
        if not isinstance(self.multiplier, int | float) or not self.multiplier > 0:
            raise ConfigurationError(
                f"retry_backoff_multiplier must be above 0, not {self.multiplier!r}"
            )

    def after(self, failures: int, chance: float) -> float:
        """Seconds to wait after that many failures. `chance` is uniform between 0 and 1."""
        if not self.first:
            return 0.0
        cap = self.cap or _YEAR
        try:
            delay = min(self.first * float(self.multiplier) ** (failures - 1), cap)
        except OverflowError:
            delay = cap
        share = _JITTER[self.jitter]
        return delay * (1 - share + share * chance)


DEFAULT_BACKOFF = Backoff(1.0, 2.0, 600.0, "partial")
"""The nine waits between ten attempts add up to at least 383 s, so they outlast five minutes."""


def backoff_of(own: BackoffOptions, inherited: BackoffOptions) -> Backoff | BackoffFunction:
    """For a handler, each option that it leaves out is the app's. A function stands alone."""
    given, defaults = _given(own), _given(inherited)
    if callable(given.get("retry_backoff")):
        if _from_parts(**{**given, "retry_backoff": 0}) != Backoff(0):
            raise ConfigurationError("a retry_backoff function takes no multiplier, max or jitter")
    elif not callable(defaults.get("retry_backoff")) or not given:
        given = defaults | given
    function: BackoffFunction | None = given.get("retry_backoff")
    return function if callable(function) else _from_parts(**given)


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    names = BackoffOptions.__optional_keys__
    return {name: options[name] for name in names if options.get(name) is not None}


def _from_parts(
    retry_backoff: float | timedelta | None = None,
    retry_backoff_multiplier: float | None = None,
    retry_backoff_max: float | timedelta | None = None,
    retry_jitter: str | None = None,
) -> Backoff:
    # A first wait on its own means that wait every time, as it does in the other SDKs.
    base = DEFAULT_BACKOFF
    if retry_backoff is not None:
        base = Backoff(seconds("retry_backoff", retry_backoff))
    return Backoff(
        base.first,
        base.multiplier if retry_backoff_multiplier is None else retry_backoff_multiplier,
        base.cap if retry_backoff_max is None else seconds("retry_backoff_max", retry_backoff_max),
        base.jitter if retry_jitter is None else retry_jitter,
    )


class ErrorBackoff:
    """Waits that double while a broker or a process keeps failing."""

    def __init__(self, longest: float) -> None:
        self._longest = longest
        self.failures = 0

    def next_wait(self) -> float:
        self.failures += 1
        return min(0.025 * 2.0 ** min(self.failures, 20), self._longest)
