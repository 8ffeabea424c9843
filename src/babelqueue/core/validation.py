"""Checks of the arguments that users give. Each error names the argument."""

from collections.abc import Collection, Mapping
from datetime import timedelta

from babelqueue.envelope.text import BLANK, has_text, well_formed
from babelqueue.exceptions import ConfigurationError, seconds


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ConfigurationError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_count(name: str, value: int, least: int = 1) -> int:
    if type(value) is not int or value < least:
        raise ConfigurationError(f"{name} must be a whole number from {least} up, not {value!r}")
    return value


def check_duration(name: str, value: float | timedelta) -> float:
    """`value` in seconds, which must be more than 0."""
    if not (duration := seconds(name, value)):
        raise ConfigurationError(f"{name} must be above 0")
    return duration


def check_id(what: str, value: str) -> str:
    if not has_text(value):
        raise ConfigurationError(f"{what} must be text that is not blank, not {value!r}")
    return value


def check_flag(name: str, value: bool) -> bool:
    if value not in (True, False):
        raise ConfigurationError(f"{name} must be True or False, not {value!r}")
    return value


def check_queue_name(queue: str) -> str:
    if not isinstance(queue, str) or not queue.strip(BLANK) or not queue.isprintable():
        raise ConfigurationError(f"a queue's name must be printable text, not {queue!r}")
    return queue


def check_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """A copy of `headers`, whose names and values must be well-formed text."""
    if not isinstance(headers, Mapping):
        raise ConfigurationError(f"headers must be a mapping, not {type(headers).__name__}")
    checked = {}
    for name, value in headers.items():
        if type(name) is type(value) is str and name.isascii() and value.isascii():
            checked[name] = value
        else:
            plain_name = check_text(f"the name of header {name!r}", name)
            checked[plain_name] = check_text(f"the value of header {name!r}", value)
    return checked


def check_text(what: str, value: object) -> str:
    """`value` as a plain `str`, if it is text that UTF-8 can hold."""
    if not isinstance(value, str):
        raise ConfigurationError(f"{what} must be text, not {type(value).__name__}")
    if (plain := well_formed(value)) != value:
        raise ConfigurationError(f"{what} has a lone surrogate, which UTF-8 cannot hold")
    return plain
