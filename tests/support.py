"""Small tools that tests share."""

import time

QUICK_RETRIES = {"max_attempts": 3, "retry_backoff": 0}
"""For tests that follow a message to its dead letter, which by default takes minutes."""


def wait_until(condition, timeout=30):
    """Poll `condition` until it gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still not true after {timeout} s: {condition}")
        time.sleep(0.02)
    return result


FRAGILE_DATA = (
    rb'{"id":9007199254740993,"rate":0.1234567890123456789,"price":10.0,'
    rb'"list":[],"object":{},"cut":"\udc80", "path":"a\/b"}'
)
"""A payload that changes if anything decodes and encodes it."""
