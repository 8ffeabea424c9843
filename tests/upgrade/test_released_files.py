"""Today's code reads what `write_released.py` had the release write.

Its SQLite file is read in transports/sqlite/test_storage.py, its outbox tables in
outbox/test_writer.py, and its idempotency and retry records in state/test_released.py.
"""

import json
import shutil
from contextlib import closing

import pytest
import redis

from babelqueue import BabelQueue, headers_from_context
from babelqueue.redrive import describe, redrive
from babelqueue.transports.kafka import commit_metadata
from babelqueue.transports.kafka.commit_metadata import Span, Unsettled
from tests.upgrade import redis_dump
from tests.upgrade.write_current import django_site
from tests.upgrade.write_released import FOLDER, URN, data_of, headers_in


@pytest.fixture(params=["list", "laravel"])
def layout(request):
    return request.param


@pytest.fixture
def app(layout, empty_redis):
    redis_dump.restore(empty_redis, FOLDER / "redis.json")
    with BabelQueue(f"{empty_redis}?laravel={int(layout == 'laravel')}", queue="orders") as app:
        yield app


def test_every_redis_message_runs_once_with_its_attempts_and_headers(app, layout, empty_redis):
    with app.transport.admin.scan("orders.dlq") as scan:
        ((letter,),) = [[*map(describe, batch)] for batch in scan]
    assert (letter.error, letter.envelope["data"]) == ("declined", data_of("dead"))
    assert redrive(app.transport, "orders.dlq").redriven == 1
    attempts = {}

    @app.handler(URN)
    def handle(data, meta, envelope):
        attempts[data["name"]] = envelope["attempts"], data, dict(headers_from_context())

    assert app.run(max_messages=6, timeout=None) == 6
    # Laravel's layout counts each recovery as an attempt.
    expected = {"abandoned": 2 * (layout == "laravel"), "retried": 1}
    expected |= dict.fromkeys(["dead", "due", "first", "second"], 0)
    assert attempts == {
        name: (count, data_of(name), headers_in(layout)) for name, count in expected.items()
    }
    assert [name for name in attempts if name in ("first", "second")] == ["first", "second"]
    prefix = "queues:" * (layout == "laravel")
    with redis.Redis.from_url(empty_redis, decode_responses=True) as client:
        assert client.keys(f"{prefix}orders*") == [f"{prefix}orders:delayed"]
    assert app.stats().delayed == 1


def test_redis_still_counts_the_workers_that_died_with_a_message(app):
    with closing(app.transport.open("orders")) as consumer:
        reserved = consumer.reserve(10, 0)
    lapses = {json.loads(each.body)["data"]["name"]: each.lapses for each in reserved}
    assert lapses == {"abandoned": 2, "retried": 0, "due": 0, "first": 0, "second": 0}


def test_a_kafka_commit_says_which_records_are_left():
    offset, metadata = json.loads((FOLDER / "kafka.json").read_text())
    spans = [Span(11, 12, 2), Span(14, 15, 1, 2, 1_800_000_000_000), Span(18, 20, 1)]
    assert commit_metadata.decode(offset, metadata) == Unsettled(20, spans)


def test_a_django_outbox_is_migrated_and_relayed(tmp_path):
    shutil.copy(FOLDER / "django.db", tmp_path)
    handled, _ = django_site(tmp_path, "read", 3)
    by_name = sorted(handled, key=lambda each: each[0]["name"])
    assert by_name == [[data_of(name), {}] for name in ("failed", "leased", "new")]
