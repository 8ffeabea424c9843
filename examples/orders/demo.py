"""Orders from PHP, Go, Java and Node services, handled in Python. It needs no server.

Run `python examples/orders/demo.py [FILE]`, where FILE holds one envelope on each line.
"""

import json
import logging
import sys
import tempfile
import time
from pathlib import Path

from babelqueue import BabelQueue, Reject

SAMPLE = Path(__file__).with_name("orders.jsonl")


def charge(data, meta, envelope):
    """Returning acknowledges the message. Any exception retries it, and Reject gives up at once."""
    order = f"order {data['order_id']} from {meta['lang']}"
    time.sleep(0.3)  # the bank takes a moment
    if data["card"] == "slow" and envelope["attempts"] == 0:
        print(f"  {order}: the bank did not answer, so it will be retried")
        raise TimeoutError("the bank did not answer")
    if data["card"] == "expired":
        print(f"  {order}: the card has expired, so it is rejected")
        raise Reject("the card has expired")
    print(f"  {order}: charged {data['total']} to {data['customer']!r}")


def notify(data, meta):
    print(f"  order {data['order_id']} from {meta['lang']}: shipped with {data['carrier']}")


def show_what_is_left(app):
    stats = app.stats("orders")
    print(f"\nThe queue now has {stats.ready} ready and {stats.dead} dead letters:")
    while message := app.transport.pop("orders.dlq", timeout=0):
        dead_letter = json.loads(message.body)["dead_letter"]
        print(f"  {dead_letter['reason']}: {dead_letter['error']}")


def main(path=SAMPLE):
    lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
    envelopes = [line for line in lines if line.strip()]

    # Change the URL to redis://… and the same code shares a queue with the real services.
    with (
        tempfile.TemporaryDirectory() as folder,
        BabelQueue(f"sqlite:///{folder}/demo.db", queue="orders", retry_backoff=0.2) as app,
    ):
        app.register("urn:shop:orders:created", charge)
        app.register("urn:shop:orders:shipped", notify)

        # These stand in for the other services. From Python, call app.publish(urn, data).
        for envelope in envelopes:
            app.transport.publish("orders", envelope)

        print(f"{app.stats('orders').ready} messages are waiting. Starting the worker:")
        app.run(burst=True)
        show_what_is_left(app)


if __name__ == "__main__":
    logging.disable()  # the worker logs each failure too, with its traceback; remove this to see
    main(*sys.argv[1:])
