"""Checks for the blocks that are neither Python nor shell."""

import json
import re
import shutil
from pathlib import Path

import psycopg
import redis

from babelqueue import BabelQueue, EnvelopeCodec
from babelqueue.transports.amqp import delays
from conformance import manifest
from conformance.live_redis import LiveRedis
from conformance.runner import run
from tests.docs.pages import ROOT


def broker_urls(text, server_url):
    """An app parses its URL at once, and connects only when it is used."""
    for url in text.split():
        BabelQueue(url).close()


def envelope(text, server_url):
    body = text.strip()
    decoded = EnvelopeCodec.decode(body)
    assert EnvelopeCodec.accepts(decoded)
    made = EnvelopeCodec.make(decoded["job"], decoded["data"])
    assert [*made, *made["meta"]] == [*decoded, *decoded["meta"]]
    assert EnvelopeCodec.encode(decoded) == body


def conformance_cases(text, server_url):
    suite = Path(shutil.copytree(manifest.OUR_SUITE, "suite"))
    (suite / "manifest.json").write_text(
        json.dumps({"identity_verdict": json.loads(f"{{{text}}}")})
    )
    (outcomes,) = run(manifest.load(suite).cases, LiveRedis(None, required=False)).values()
    assert list(outcomes.values()) == [{"status": "pass"}]


def redis_command(text, server_url):
    """That the ACL's user can do the work is for the transport's own tests, which read the page."""
    with redis.Redis.from_url(server_url("redis")) as client:
        assert client.execute_command(*text.split())


def postgres_grants(text, server_url):
    """That they are enough is for the transport's own tests, which read the page."""
    with BabelQueue(server_url("postgres")) as app:
        app.stats()
    with psycopg.connect(server_url("postgres")) as connection:
        connection.execute(f"CREATE ROLE shop; {text}")
        connection.rollback()


def rabbitmq_permissions(text, server_url):
    allowed = re.compile(text.strip())
    dead_letters = BabelQueue("amqp://localhost").dead_letter_queue_of("orders")
    for name in ("orders", dead_letters, delays.due_queue_of("orders"), delays._name(0)):
        assert allowed.search(name), name
    assert not allowed.search("invoices")


def class_diagram(text, server_url):
    source = "".join(path.read_text() for path in (ROOT / "src/babelqueue").rglob("*.py"))
    for name, method in re.findall(r"\b([A-Z]\w+)(?:\.(\w+))?", text):
        assert re.search(rf"^class {name}\b", source, re.M), name
        assert not method or f"def {method}(" in source, method


_BY_OPENING = {
    r"[\w+]+://": broker_urls,
    r'\{"job"': envelope,
    r'"\w+": \{"cases"': conformance_cases,
    r"GRANT ": postgres_grants,
    r"ACL SETUSER": redis_command,
    r"\^\(orders": rabbitmq_permissions,
    r"app\.publish ─▶": class_diagram,
}


def check_for(block):
    for opening, check in _BY_OPENING.items():
        if re.match(opening, block.text):
            return check
    raise AssertionError(f"nothing checks this block; add a check to {__name__}:\n{block.text}")
