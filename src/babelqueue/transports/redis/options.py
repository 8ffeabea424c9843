"""Checks the options that only the transport has."""

from babelqueue.exceptions import ConfigurationError


def lease_seconds(text: str) -> int | None:
    return None if text.lower() == "null" else int(text)


def check_retry_after(value: int | None) -> int | None:
    if value is not None and (type(value) not in (int, float) or value < 1 or value % 1):
        raise ConfigurationError(
            f"retry_after must be whole seconds, at least 1, or None (null in a URL), not {value!r}"
        )
    return value


def check_migration_batch_size(value: int) -> int:
    if type(value) is not int or not (value == -1 or value >= 1):
        raise ConfigurationError(
            f"migration_batch_size must be -1 (all) or at least 1, not {value!r}"
        )
    return value
