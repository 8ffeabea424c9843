"""Gives the demo's charts a past. Real apps never do this: their workers write these records."""

import math
import random

from babelqueue.state.base import Put
from babelqueue.worker.monitoring.records import COUNTS, SPANS, CountsRecord, Totals

# For each queue: its URN, runs a minute, the share that fails, and the seconds for one run.
USUAL = {
    "orders": ("urn:shop:orders:created", 240, 0.02, 0.27),
    "emails": ("urn:shop:emails:receipt", 230, 0.01, 0.11),
    "catalog": ("urn:shop:catalog:import", 90, 0.02, 1.0),
    "reports": ("urn:shop:reports:export", 2, 0, 45.0),
}


def write_history(app):
    store = app.features.state("the demo")
    now, writes = store.now(), []
    for span in SPANS.values():
        for ago in range(span.periods):
            start, everything = span.start_of(now) - ago * span.step, {}
            for queue, (urn, *usual) in USUAL.items():
                everything[urn] = totals = made_up(ago, span.step / 60, *usual)
                writes.append((span.key(queue, start), {urn: totals}, span.keep))
            writes.append((span.key(None, start), everything, span.keep))
    store.commit([[Put(key, COUNTS.encode(CountsRecord(it)), keep)] for key, it, keep in writes])


def made_up(ago, minutes, rate, failing, seconds):
    outage = math.exp(-(((ago - 21) / 3) ** 2))
    runs = round(minutes * rate * (1 + 0.3 * math.sin(ago / 7)) * random.uniform(0.85, 1.15))
    failed = round(runs * failing * (random.uniform(0.3, 1.7) + 9 * outage))
    wait = random.uniform(0.5, 1.1) + 4 * outage
    return Totals(runs - failed, failed, runs * seconds, runs, runs * wait)
