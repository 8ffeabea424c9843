"""Wrote the files beside it, when it was run at commit ee78b1c: `write.py FOLDER REDIS_URL`."""

import json
import sys
from contextlib import suppress
from datetime import timedelta

from babelqueue.idempotency import RedisStore, SqliteStore, wrap
from babelqueue.retries import RetriesExhausted, RetryStore, durable_retry

LONG = {"ttl": timedelta(days=36_000), "lease": timedelta(days=36_000)}


def write_idempotency(store):
    store.remember("remembered")
    store.remember("é:\udc80")
    store.claim("running", "holder")
    wrap(store, lambda data: {"a:b": 1}, key=lambda data: "kept", keep_result=True)({}, {})


def write_retries(store):
    with suppress(RetriesExhausted):
        durable_retry(key="exhausted", store=store, max_attempts=2)(lambda: 1 / 0)()
    with suppress(ZeroDivisionError):
        durable_retry(key="begun", store=store, retry=lambda state: False)(lambda: 1 / 0)()


if __name__ == "__main__":
    import redis

    folder, redis_url = sys.argv[1:]
    url = f"sqlite:///{folder}/stores.db"
    for store in SqliteStore(url, **LONG), RedisStore(redis_url, **LONG):
        with store:
            write_idempotency(store)
            wrap(store, lambda data: 7, keep_result=True)({}, {"id": "queued", "queue": "first"})
    with RetryStore(url) as store:
        write_retries(store)
    client = redis.Redis.from_url(redis_url, decode_responses=True)
    with open(f"{folder}/redis.json", "w") as file:
        print(json.dumps({k: client.get(k) for k in sorted(client.keys())}, indent=2), file=file)
