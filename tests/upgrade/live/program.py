"""An application that uses only what both versions document: `program.py COMMAND URL QUEUE ...`.

Its handlers append to `journal` in the working folder, and the files there steer them.
"""

import json
import os
import sys
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

import babelqueue
from babelqueue import BabelQueue, Reject, Retry, headers_from_context
from babelqueue.idempotency import RedisStore, SqliteStore, wrap
from babelqueue.redrive import redrive

VERSION = "new" if Path(babelqueue.__file__).with_name("core").exists() else "old"
DATA = {"id": 2**53 + 1, "rate": 0.1, "name": "Zoë 🚚", "list": [], "object": {}}
# Its bytes change if anything decodes and encodes it.
WRITTEN_DATA = '{"id":9007199254740993, "rate":0.10,"name":"Zo\\u00eb 🚚","list":[ ],"object":{}}'
WAIT = 2


def note(event, envelope, **more):
    entry = {"version": VERSION, "event": event, "id": envelope["meta"]["id"], "at": time.time()}
    entry |= {"attempts": envelope["attempts"], "data": envelope["data"]}
    entry |= {"headers": dict(headers_from_context()), **more}
    with open("journal", "ab", buffering=0) as journal:
        journal.write(json.dumps(entry).encode() + b"\n")


def plain(data, meta, envelope):
    note("done", envelope)


def fail_at_first(envelope):
    if envelope["attempts"] < 2 or os.path.exists("outage"):
        note("failed", envelope)
        raise Retry(after=WAIT)


def flaky(data, meta, envelope):
    fail_at_first(envelope)
    note("done", envelope)


def doomed(data, meta, envelope):
    fail_at_first(envelope)
    raise Reject("for good")


def rejected(data, meta, envelope):
    if os.path.exists("outage"):
        raise Reject("for now")
    note("done", envelope)


def hanging(data, meta, envelope):
    with suppress(FileNotFoundError):
        os.unlink(f"hang-{VERSION}")
        threading.Event().wait()
    note("done", envelope)


def fatal(data, meta, envelope):
    note("died", envelope)
    time.sleep(0.1)
    os._exit(1)


def slow(data, meta, envelope):
    time.sleep(0.5)
    note("done", envelope)


def charge(data, meta, envelope):
    note("charged", envelope)
    time.sleep(0.05)  # So that a duplicate is likely to meet the claim.
    return {"charged by": VERSION}


def work(app, store_url, concurrency):
    store = (RedisStore if store_url.startswith("redis") else SqliteStore)(store_url)
    guarded = wrap(store, charge, keep_result=True)

    def once(data, meta, envelope):
        note("done", envelope, result=guarded(data, meta, envelope))

    for handler in plain, flaky, doomed, rejected, hanging, fatal, slow, once:
        app.register(f"urn:test:{handler.__name__}", handler)
    app.run(concurrency=int(concurrency))


def publish(app, messages):
    """Each is a handler's name and options. With `id`, it goes as a finished envelope."""
    for kind, options in json.loads(messages):
        if id := options.get("id"):
            meta = {"id": id, "queue": app.queue, "lang": "go", "schema_version": 1}
            meta["created_at"] = int(time.time() * 1000)
            app.transport.publish(
                app.queue,
                f'{{"job":"urn:test:{kind}","trace_id":"{uuid.uuid4()}","data":{WRITTEN_DATA},'
                f'"meta":{json.dumps(meta)},"attempts":0}}',
            )
        print(id or app.publish(f"urn:test:{kind}", DATA, **options))


def redrive_rejected(app):
    dead_letters = app.dead_letter_queue_of(app.queue)
    result = redrive(app.transport, dead_letters, select=lambda it: "rejected" in it["job"])
    print(result.redriven)


if __name__ == "__main__":
    command, url, queue, *arguments = sys.argv[1:]
    with BabelQueue(url, queue=queue, max_attempts=500) as app:
        globals()[command](app, *arguments)
