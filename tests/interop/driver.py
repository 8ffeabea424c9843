"""Application code that runs unchanged on this package and on the published Python SDK.

As a program, it reads a request on stdin, calls the function that it names, and prints the result.
"""

import json
import os
import sys
import time
from contextlib import closing, contextmanager
from importlib import import_module

from babelqueue import BabelQueue, headers_from_context

URN = "urn:shop:orders:created"
PATIENCE = 20


class PaymentError(Exception):
    pass


def connect(url, options, transport):
    module, _, name = transport.partition(".")
    return closing(getattr(import_module(f"babelqueue.{module}"), name)(url, **options))


@contextmanager
def open_app(queue, connection, **settings):
    with connect(**connection) as transport:
        yield BabelQueue(
            transport=transport,
            queue=queue,
            dead_letter=True,
            **{"max_attempts": 3, "retry_backoff": 0} | settings,
        )


def publish(queue, connection, payloads, headers=None, trace_id=None):
    with open_app(queue, connection) as app:
        if headers:
            return [app.publish_with_headers(URN, data, headers) for data in payloads]
        return [app.publish(URN, data, trace_id=trace_id) for data in payloads]


def publish_raw(queue, connection, bodies):
    with connect(**connection) as transport:
        for body in bodies:
            transport.publish(queue, body)


def publish_delayed(queue, connection, body, delay):
    with connect(**connection) as transport:
        transport.publish_delayed(queue, body, delay)


def take_raw(queue, connection, count):
    bodies = []
    with connect(**connection) as transport:
        for _ in range(count):
            message = transport.pop(queue, PATIENCE)
            transport.ack(message)
            bodies.append(message.body)
    return bodies


def abandon(queue, connection):
    """Reserve a message and die. Only for a process of its own."""
    with connect(**connection) as transport:
        print(json.dumps(transport.pop(queue, PATIENCE).body), flush=True)
        os._exit(0)


def work(queue, connection, count=1, fails=False, **settings):
    """Settle `count` deliveries, and give each envelope and headers that the handler saw."""
    seen = []

    def handle(data, meta, envelope):
        seen.append({**envelope, "headers": dict(headers_from_context())})
        if fails:
            raise PaymentError("carte refusée")

    with open_app(queue, connection, **settings) as app:
        app.register(URN, handle)
        app.consume(max_messages=count, timeout=PATIENCE, handle_signals=False)
    return seen


def serve(queue, connection, log):
    """Write each message's id to the file `log`, until SIGTERM."""
    with open_app(queue, connection) as app, open(log, "a", buffering=1) as ids:

        @app.handler(URN)
        def handle(data, meta):
            time.sleep(0.01)  # So that a backlog lasts long enough for another worker to share it.
            ids.write(meta["id"] + "\n")

        app.consume()


def sqs_requests(queue, connection, region, endpoint):
    """Publish one message, and give the QueueUrl of each request that it took."""
    import boto3

    urls = []
    client = boto3.client("sqs", region, endpoint_url=endpoint)
    client.meta.events.register(
        "provide-client-params", lambda params, **_: urls.append(params.get("QueueUrl"))
    )
    connection["options"]["client"] = client
    publish(queue, connection, [{}])
    return urls


def redrive(queue, connection):
    from babelqueue.redrive import redrive

    with connect(**connection) as transport:
        return redrive(transport, queue, max=1, bypass=True, timeout=PATIENCE).redriven


def reinject(queue, connection):
    """Wait for parked Kafka records, and move them to `queue`."""
    from babelqueue.kafka_retry import RetryReinjector

    options = connection["options"] | {"work_topics": [queue], "group_id": f"{queue}-reinject"}
    deadline = time.monotonic() + PATIENCE
    with closing(RetryReinjector(connection["url"], **options)) as reinjector:
        while not (moved := reinjector.run_once()) and time.monotonic() < deadline:
            pass
    return moved


if __name__ == "__main__":
    request = json.load(sys.stdin)
    print(json.dumps(globals()[request.pop("action")](**request)))
