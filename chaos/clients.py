"""The processes under test: `python -m chaos.clients PROGRAM OPTIONS_AS_JSON`."""

import asyncio
import json
import logging
import sys
import time
import uuid
from pathlib import Path
from pkgutil import resolve_name

from babelqueue import BabelQueue
from babelqueue.core.context import current_call
from babelqueue.exceptions import PublishError, TransportError
from babelqueue.worker.isolation import SUSPECT_LAPSES
from chaos.ledger import Confirmed, Ledger, LedgerWriter, Ran, Sent
from chaos.messages import FOREIGN, MAX_ATTEMPTS, URN, fails, foreign_body, is_intact, payload_of

CALLS = [("many", 50), *[("one", 1), (FOREIGN, 1)] * 4]
"""What a producer does in turn: how it publishes, and how many messages."""
PUBLISH_LIMIT_FILE = "publish-limit"
"""A file whose size says how many messages may be published by now."""


class PlannedError(Exception):
    pass


def produce(transport, queue, name, directory, numbers):
    """Publish `range(*numbers)`, each until it is accepted. A restart resumes from the ledger."""
    app = BabelQueue(transport=transport, queue=queue)
    ledger, earlier = LedgerWriter(directory, name), Ledger(directory, name)
    earlier.catch_up()
    waiting = [number for number in range(*numbers) if number not in earlier.accepted]
    while waiting:
        limit = Path(directory, PUBLISH_LIMIT_FILE).stat().st_size
        for method, size in CALLS:
            if batch := [number for number in waiting[:size] if number < limit]:
                waiting[: len(batch)] = _publish(app, ledger, method, batch)
        time.sleep(0.02)
    while True:
        time.sleep(60)  # It never exits, so any exit can be reported as a problem.


def _publish(app, ledger, method, numbers):
    """Returns the numbers that were not confirmed."""
    send, unconfirmed = f"{method}-{uuid.uuid4().hex}", []
    ledger.write(Sent(time.time(), ledger.process, send, numbers))
    try:
        if method == FOREIGN:
            app.transport.publish(app.queue, foreign_body(numbers[0], send))
        elif method == "one":
            app.publish(URN, payload_of(numbers[0]), trace_id=send)
        else:
            app.publish_many(URN, map(payload_of, numbers), trace_id=send)
    except TransportError as error:
        logging.warning("could not publish: %s", error)
        is_partial = isinstance(error, PublishError)
        unconfirmed = [numbers[at] for at in error.unconfirmed] if is_partial else numbers
    ledger.write(Confirmed(time.time(), send, [n for n in numbers if n not in unconfirmed]))
    return unconfirmed


def work(transport, queue, name, directory, concurrency, handler_seconds, is_async):
    ledger = LedgerWriter(directory, name)

    def record(data, envelope):
        call, number, attempts = current_call.get(), data["n"], envelope["attempts"]
        send, body, failed = envelope["trace_id"], call.delivery.body, fails(number, attempts)
        isolated = call.delivery.lapses >= SUSPECT_LAPSES and len(call.session.held) == 1
        outcome = attempts, failed, is_intact(number, send, body), isolated
        ledger.write(Ran(time.time(), ledger.process, send, number, *outcome))
        data.clear()  # must not reach a retry or a dead letter
        if failed:
            raise PlannedError

    def handle(data, meta, envelope):
        if handler_seconds:
            time.sleep(handler_seconds)
        record(data, envelope)

    async def handle_on_loop(data, meta, envelope):
        await asyncio.sleep(handler_seconds)
        record(data, envelope)

    options = {"concurrency": concurrency, "max_attempts": MAX_ATTEMPTS, "retry_backoff": 0.2}
    with BabelQueue(transport=transport, queue=queue, **options) as app:
        app.register(URN, handle_on_loop if is_async else handle)
        app.run()


def _is_unplanned(record):
    return "PlannedError" not in record.getMessage()


def main(produce, work):
    logging.basicConfig(format="%(created).3f %(process)d %(message)s")
    logging.getLogger("babelqueue").setLevel(logging.INFO)
    logging.root.handlers[0].addFilter(_is_unplanned)
    options = json.loads(sys.argv[2])
    connect = resolve_name(options.pop("connect"))
    {"produce": produce, "work": work}[sys.argv[1]](connect(options.pop("url")), **options)


if __name__ == "__main__":
    main(produce, work)
