"""What the optional features add to each message."""

from benchmarks.brokers import memory, redis, sqlite
from benchmarks.drivers import with_features
from benchmarks.libraries import Library
from benchmarks.measuring import Row, Run
from benchmarks.rows.builders import row, with_peer
from benchmarks.scenarios import outbox, overheads, payloads

SIZES = {"400 bytes": Run.size, "100 KB": 100_000}
ORDERS = {"2 lines": (2, 1_000), "1,000 lines": (1_000, 6)}
"""The lines of an order, at 43 bytes each, and the orders in one sample."""
SETUPS = {
    "tracing without an SDK": with_features.TracedWithoutSdk,
    "tracing with the SDK": with_features.TracedWithSdk,
    "Django": with_features.InDjango,
}


def cost(name: str, figure: str, run: Run) -> Row:
    return Row(name, figure, run, unit=" µs")


def payload_rows(feature: str, label: str) -> list[Row]:
    lines, count = ORDERS[label]
    run = Run(memory, payloads.overhead, count, options={"feature": feature, "lines": lines})
    return [
        cost(f"payload, {feature}, publish, {label}", "publish", run),
        cost(f"payload, {feature}, consume, {label}", "consume", run),
    ]


def sized_rows(label: str) -> list[Row]:
    size = SIZES[label]
    count = 500 if size == Run.size else 100
    rows = [cost(f"outbox write, {label}", "cost", Run(sqlite, outbox.write, 4 * count, size=size))]
    for store in memory, redis, sqlite:
        run = Run(store, overheads.idempotency_overhead, count // 2, size=size)
        rows.append(cost(f"idempotency, {store.__name__} store, {label}", "consume", run))
    for setup, driver in SETUPS.items():
        run = Run(memory, overheads.driver_overhead, count, Library("ours", driver), size)
        rows += [cost(f"{setup}, {step}, {label}", step, run) for step in ("publish", "consume")]
    return rows


ROWS = [
    row("outbox relay", "relay", *with_peer(Run(redis, outbox.relay, 80_000), 3_000), 10),
    *(each for label in SIZES for each in sized_rows(label)),
    *(each for name in payloads.FEATURES for label in ORDERS for each in payload_rows(name, label)),
]
