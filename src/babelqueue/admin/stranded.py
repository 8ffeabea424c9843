"""Messages that another SDK reserved without a lease, and never finished.

Nothing on the broker says whether that SDK's worker is still alive. Requeuing a message that it
still holds runs the message twice, so only those that stay reserved while watched are listed.
"""

import time
from collections import Counter
from collections.abc import Sequence

from babelqueue.admin.reading import fingerprint
from babelqueue.app import BabelQueue
from babelqueue.core.validation import check_queue_name
from babelqueue.exceptions import seconds
from babelqueue.transports.browser import Message

MAX_LISTED = 1_000


def unleased(app: BabelQueue, queue: str) -> list[Message]:
    """One look, which includes what live workers are running. Most brokers never have any."""
    browser = app.transport.browser
    return browser.unleased(check_queue_name(queue), MAX_LISTED) if browser else []


def still_unleased(app: BabelQueue, queue: str, earlier: Sequence[Message]) -> list[Message]:
    """Those of an earlier look that are still reserved without a lease."""
    left, found = Counter(fingerprint(message.body) for message in earlier), []
    for message in unleased(app, queue) if earlier else ():
        if left[key := fingerprint(message.body)]:
            left[key] -= 1
            found.append(message)
    return found


def find_stranded(app: BabelQueue, queue: str, watch: float) -> list[Message]:
    """Those that stay reserved for `watch` seconds, which should be longer than any job."""
    watch = seconds("watch", watch)
    if found := unleased(app, queue):
        time.sleep(watch)
    return still_unleased(app, queue, found)


def requeue(app: BabelQueue, queue: str, stranded: Sequence[Message]) -> int:
    """Make ready, unchanged, those that are still reserved without a lease. Returns how many."""
    browser = app.transport.browser
    found = still_unleased(app, queue, stranded)
    return sum(browser.requeue(queue, message.ref) for message in found) if browser else 0
