"""A busy shop, to see in the dashboard. It needs the extra [web], and no server.

`python examples/orders/traffic.py [OPTIONS]` starts two workers and the dashboard on a scratch
queue, and publishes until Ctrl-C. The options are those of `babelqueue dashboard`.
"""

import contextlib
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from made_up_history import write_history

from babelqueue import BabelQueue, JobCancelled, Reject, Router, current_job

CUSTOMERS = ("Zoë Müller", "Smith & Sons", "Aiko Tanaka", "Omar Haddad", "Lucía Ortega")
jobs = Router()


@jobs.job("urn:shop:orders:created", queue="orders", max_attempts=3, retry_backoff=4)
def charge(data):
    time.sleep(random.uniform(0.05, 0.5))
    if data["card"] == "expired":
        raise Reject(f"the card for order {data['order_id']} has expired")
    if data["card"] == "slow":
        raise TimeoutError(f"the bank did not answer within {random.randint(2900, 3100)} ms")


@jobs.job("urn:shop:emails:receipt", queue="emails", max_attempts=1)
def send_receipt(data):
    time.sleep(random.uniform(0.02, 0.2))
    return data["address"]


@jobs.job("urn:shop:reports:export", queue="reports", track=True)
def export(data):
    job = current_job()
    for page in range(1, data["pages"] + 1):
        if job.is_cancelled:
            raise JobCancelled
        job.progress(page, data["pages"], f"rendering page {page}")
        time.sleep(1)


@jobs.job("urn:shop:catalog:import", queue="catalog", max_attempts=1)
def import_product(data):
    time.sleep(random.uniform(0.5, 1.5))
    if data["sku"] % 40 == 7:
        raise ValueError(f"product {data['sku']} has no price")


@jobs.job("urn:shop:catalog:reindex", queue="catalog")
def reindex(data):
    time.sleep(1)


def create_app():
    app = BabelQueue(queue="orders", concurrency=4)
    app.include(jobs)
    app.schedule("reindex-catalog", reindex, every=60)
    app.schedule("nightly-sales", export, {"pages": 30}, cron="30 2 * * *", tz="Europe/Berlin")
    return app


def publish_order(number):
    card = random.choices(["good", "slow", "expired"], [95, 2, 3])[0]
    order = {"order_id": number, "customer": random.choice(CUSTOMERS), "card": card}
    lines = [{"sku": random.randint(1, 500), "price": random.randint(300, 9000) / 100}]
    charge.enqueue(order | {"lines": lines}, headers={"request-id": f"{random.getrandbits(48):x}"})
    address = {"address": f"customer{number}@example.com"} if number % 60 else {}
    send_receipt.enqueue({"order_id": number} | address, delay=random.choice([0, 0, 30]))


def publish_for_ever(app):
    for number in range(800, 1000):  # A rush at opening time, so that there is a backlog to see.
        publish_order(number)
    app.transport.publish("orders", '{"job":"urn:shop:orders:created","data":"order=1004"}')
    for tick in itertools.count():
        publish_order(1000 + tick)
        if tick % 120 == 0:
            export.enqueue({"report": "sales", "pages": random.randint(30, 60)})
        if tick % 400 == 0:
            with app.batch(then=reindex, queue="catalog") as batch:
                for sku in range(200):
                    batch.add(import_product, {"sku": sku})
        time.sleep(random.uniform(0.05, 0.45))


@contextlib.contextmanager
def running(*arguments, **streams):
    command = [sys.executable, "-m", "babelqueue", *arguments]
    with subprocess.Popen(command, cwd=Path(__file__).parent, **streams) as process:
        try:
            yield process
        finally:
            process.kill()  # The queue is about to be deleted, so no job needs to finish.


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        url = f"sqlite:///{folder}/shop.db"
        os.environ.update(BABELQUEUE_URL=url, BABELQUEUE_STATE_URL=url)
        app = stack.enter_context(create_app())
        write_history(app)
        for queues in (("orders", "emails"), ("reports", "catalog")):
            options = [f"--queue={queue}" for queue in queues]
            stack.enter_context(
                running("worker", "traffic:app", *options, stderr=subprocess.DEVNULL)
            )
        print("The traffic is real; the charts' past is made up. Ctrl-C ends it.", flush=True)
        stack.enter_context(running("dashboard", "--port=0", *sys.argv[1:]))
        with contextlib.suppress(KeyboardInterrupt):
            publish_for_ever(app)


if __name__ == "__main__":
    main()
else:
    app = create_app()
