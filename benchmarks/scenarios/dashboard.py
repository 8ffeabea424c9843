"""Opens the dashboard's pages on a queue that is full of waiting and dead messages."""

import html
import re
import statistics
import sys
import threading
import time
from itertools import count, islice

from benchmarks.drivers.base import URN
from benchmarks.scenarios.workload import Workload

FIGURES = ("overview", "slowest queue page", "search", "failures", "slowest other page")
COUNTED = "overview, until its counts are in"
_ROUNDS = 3


def open_pages(work: Workload) -> None:
    """The median time to read and render, each time with an empty cache, and without HTTP."""
    from babelqueue import BabelQueue
    from babelqueue.web.access import Access
    from babelqueue.web.requests import Request
    from babelqueue.web.site import Site

    app, queue = BabelQueue(work.driver.url, queue=work.driver.queue), work.driver.queue
    work.fill()
    _fill_with_dead_letters(app, work)

    def opened(address: str, until_counted: bool = False) -> tuple[float, str]:
        path, _, query = address.partition("?")
        site, request = Site(lambda: app), Request("GET", path, query, {}, {}, "localhost", False)
        began = time.perf_counter()
        response = site.respond(request, Access("bench"))
        while until_counted and b">Counting<" in response.body:
            time.sleep(0.02)
            response = site.respond(request, Access("bench"))
        took = time.perf_counter() - began
        if response.status_code != 200:
            sys.exit(f"{address} answered with the status {response.status_code}")
        # A count that is still running would slow the next page.
        for thread in threading.enumerate():
            if thread.name == "babelqueue-dashboard-read":
                thread.join()
        return took * 1000, bytes(response.body).decode()

    listing = f"queue?name={queue}"
    link = re.search(r'href="\./(message[^"]+)', opened(f"{listing}&state=dead")[1])
    assert link
    by_id = f"message?queue={queue}&id=nowhere"
    addresses = (
        [""],
        [f"{listing}&state={state}" for state in ("ready", "delayed", "in_flight", "dead")],
        [f"{listing}&q=nowhere", f"{listing}&state=dead&q=nowhere"],
        ["failures"],
        [html.unescape(link[1]), by_id, "workers", "schedules", "batches"],
    )
    for figure, group in zip(FIGURES, addresses, strict=True):
        medians = (statistics.median(opened(it)[0] for _ in range(_ROUNDS)) for it in group)
        work.figures[figure] = max(medians)
    work.figures[COUNTED] = statistics.median(opened("", True)[0] for _ in range(_ROUNDS))


def _fill_with_dead_letters(app, work: Workload) -> None:
    from babelqueue import EnvelopeCodec
    from babelqueue.core.messages import Outgoing
    from babelqueue.envelope import records
    from babelqueue.envelope.summary import Summary

    body = EnvelopeCodec.encode(EnvelopeCodec.make(URN, work.order)).encode()
    block = records.block("failed", app.queue, 10, time.time(), error="order NUMBER was refused")
    record, name = records.failure_record(body, block), app.dead_letter_queue_of(app.queue)
    letters = (Outgoing(name, record.replace(b"NUMBER", b"%d" % n), Summary()) for n in count())
    for left in range(work.count, 0, -5_000):
        app.transport.send(list(islice(letters, min(left, 5_000))))
