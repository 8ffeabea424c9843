"""Has the release write `files/0.1.0`: `python -m tests.upgrade.write_released`."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from tests.servers.redis import RedisServer
from tests.upgrade import redis_dump
from tests.upgrade.release import OLD, ROOT, python

FOLDER = Path(__file__).with_name("files") / "0.1.0"
LAYOUTS = {"list": "?retry_after=2", "laravel": "?retry_after=2&laravel=1"}
CENTURY = 100 * 365 * 24 * 3600
URN = "urn:shop:order"
LONG_AGO = 1_600_000_000
"""The writers' clock, so that what they leave is due whatever the reader's says."""


def data_of(name):
    return {"name": name, "id": 2**53 + 1, "text": "Zoë 🚚", "list": [], "object": {}}


def headers_in(layout):
    return {"tenant": "acme"} if layout == "list" else {}


def redis_app(url, seconds_later):
    from babelqueue import BabelQueue
    from babelqueue.redis_transport import RedisTransport

    transport = RedisTransport(url, clock=lambda: LONG_AGO + int(seconds_later))
    return BabelQueue(transport=transport, queue="orders")


def write_redis(url):
    from babelqueue import Reject, Retry

    def fail(data):
        raise Reject("declined") if data["name"] == "dead" else Retry(after=3)

    fail.__code__ = fail.__code__.replace(co_filename="shop.py")  # For the dead letter's traceback.
    for layout, options in LAYOUTS.items():
        app = redis_app(url + options, 10)
        app.register(URN, fail)

        def publish(name, app=app, layout=layout, **options):
            app.publish(URN, data_of(name), headers=headers_in(layout), **options)

        # Two workers die with this one in hand, and the second's reservation stays.
        publish("abandoned")
        for at in 0, 10:
            python(OLD, "-m", __spec__.name, "die_in_a_handler", url + options, at, cwd=ROOT)
        publish("dead")
        publish("retried")
        app.run(max_messages=2)
        publish("due", delay=2)
        publish("far off", delay=CENTURY)
        publish("first")
        publish("second")
    redis_dump.dump(url, FOLDER / "redis.json")


def die_in_a_handler(url, seconds_later):
    app = redis_app(url, seconds_later)
    app.register(URN, lambda data: os._exit(0))
    app.run()


def write_kafka_commit():
    """Of the offsets 10 to 19, 11 is running, 14 waits for a retry and 18 and 19 are fetched."""
    from babelqueue.transports.kafka.progress import Progress

    from babelqueue.transports.messages import Delivery

    progress = Progress(10, None)
    for offset in range(10, 20):
        progress.add(offset, Delivery(b"", None), 0)
    progress.entries = {at: progress.entries[at] for at in (11, 14, 18, 19)}
    progress.entries[11].delivery.lapses, progress.entries[11].may_be_running = 1, True
    progress.entries[14].attempts, progress.entries[14].due = 2, 1_800_000_000_000
    (FOLDER / "kafka.json").write_text(json.dumps(progress.commit(is_last=False)) + "\n")


def write_django_outbox():
    import django
    from django.conf import settings
    from django.core.management import call_command

    from babelqueue import EnvelopeCodec
    from babelqueue.django.outbox import DjangoOutboxStore
    from babelqueue.outbox import Outbox

    (path := FOLDER / "django.db").unlink(missing_ok=True)
    settings.configure(
        INSTALLED_APPS=["babelqueue.django", "babelqueue.django.outbox"],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": path}},
    )
    django.setup()
    call_command("migrate")
    time.time = lambda: LONG_AGO
    store = DjangoOutboxStore(lease=1)
    for name in "leased", "failed", "new":
        Outbox(store).write(EnvelopeCodec.make(URN, data_of(name), queue="orders"))
    _, failed = store.reserve("a relay that died", 2)
    store.release("a relay that died", [failed.id], "the broker is down", 1)


def main():
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, RedisServer(scratch) as server:
        for call in ["write_redis", server.url], ["write_kafka_commit"], ["write_django_outbox"]:
            python(OLD, "-m", __spec__.name, *call, cwd=ROOT)


if __name__ == "__main__":
    function, *arguments = sys.argv[1:] or ["main"]
    globals()[function](*arguments)
