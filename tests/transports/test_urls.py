"""A URL from a secret or a .env file means the same as a clean one."""

import os
import traceback

import pytest
from click.testing import CliRunner

from babelqueue import BabelQueue
from babelqueue.cli import main
from babelqueue.core.features import Feature
from babelqueue.core.urls import UrlOptions
from babelqueue.exceptions import ConfigurationError
from babelqueue.idempotency import RedisStore, SqliteStore
from babelqueue.redis_transport import RedisTransport
from babelqueue.retries import RetryStore
from babelqueue.transports.amqp.options import parameters_of
from babelqueue.transports.registry import transport_for
from babelqueue.transports.sqlite import SqliteTransport
from babelqueue.transports.sqs import SqsTransport

SPOILERS = {
    "CR": "{}\r".format,
    "CRLF": "{}\r\n".format,
    "spaces": " \t{} \xa0".format,
    "BOM": "\ufeff{}\n".format,
    "double quotes": '"{}"\r'.format,
    "single quotes": "'{}\n'".format,
    "capitals": lambda url: url[: url.index(":")].upper() + url[url.index(":") :],
}


@pytest.fixture(params=SPOILERS)
def spoil(request):
    return SPOILERS[request.param]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BABELQUEUE_URL", raising=False)
    monkeypatch.setenv("BABELQUEUE_CONFIG", str(tmp_path / "config.toml"))


def databases():
    return {name for name in os.listdir() if ".db" in name and not name.endswith(("-wal", "-shm"))}


def test_every_way_to_name_a_file_opens_the_same_one(spoil, monkeypatch):
    url = spoil("sqlite:///Jobs.db")
    with BabelQueue(url) as app:
        app.publish("urn:x", {})
        assert app.broker == "sqlite:///Jobs.db"
    with BabelQueue(transport=SqliteTransport(url)) as app:
        app.publish("urn:x", {})
    with SqliteStore(url) as store:
        store.remember("id")
    with RetryStore(url) as retries:
        retries.get("key")
    assert CliRunner().invoke(main, ["size", "--url", url]).output == "2\n"
    with open("config.toml", "w") as file:
        file.write('url = "{}"'.format("".join(f"\\u{ord(each):04x}" for each in url)))
    assert CliRunner().invoke(main, ["size"]).output == "2\n"
    os.remove("config.toml")
    monkeypatch.setenv("BABELQUEUE_URL", url)
    assert CliRunner().invoke(main, ["size"]).output == "2\n"
    with BabelQueue() as app:
        assert app.stats().ready == 2
    assert databases() == {"Jobs.db"}


def test_redis_is_reached_with_the_same_keys(spoil, redis_url, queue):
    url = f"{redis_url}?laravel=1&prefix=Shop:"
    with RedisTransport(spoil(url)) as spoilt, RedisTransport(url) as clean:
        spoilt.publish(queue, "{}")
        assert clean.admin.count(queue).ready == 1
    with RedisStore(spoil(redis_url)) as spoilt, RedisStore(redis_url) as clean:
        spoilt.remember(queue)
        assert clean.seen(queue)


def test_the_other_brokers_read_the_same_settings(spoil):
    assert parameters_of(spoil("amqp://127.0.0.1/Shop")).virtual_host == "Shop"
    with SqsTransport(spoil("sqs://eu-west-1?fifo=1")) as transport:
        assert Feature.ORDERED_KEYS in transport.traits.features
    url = spoil("kafka://127.0.0.1:9092?group_id=Billing")
    transport_for(url).close()
    assert UrlOptions(url).remaining == {"group_id": "Billing"}


@pytest.mark.parametrize("blank", ["\r", " ", '""', "''\r\n"])
def test_a_blank_variable_is_an_unset_one(monkeypatch, blank):
    monkeypatch.setenv("BABELQUEUE_URL", blank)
    with BabelQueue() as app:
        assert app.broker == "sqlite://"


def test_a_url_may_be_put_together_from_lines():
    options = UrlOptions("kafka://ada\n:secret\r\n@a\n,b\r?group_id=g\r&x=1")
    assert options.base == "kafka://ada:secret@a,b"
    assert options.remaining == {"group_id": "g", "x": "1"}


@pytest.mark.parametrize("start", ["sqlite:///jobs.db", "kafka://127.0.0.1?group_id=g"])
def test_a_second_line_is_refused_without_being_shown(start):
    url = f"{start}\nPASSWORD=hunter2"
    with pytest.raises(ConfigurationError, match="line break") as raised:
        BabelQueue(url)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(("written", "name"), [("a b'.db", "a b'.db"), ("a.db%0D", "a.db\r")])
def test_what_belongs_to_a_name_is_kept(written, name):
    with BabelQueue(f"sqlite:///{written}") as app:
        app.publish("urn:x", {})
    assert databases() == {name}
