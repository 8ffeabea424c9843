"""What the release's manual shows still works, but for the breaks in CHANGELOG.md."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest
import redis

from babelqueue import BabelQueue, EnvelopeCodec
from babelqueue.redrive import redrive
from babelqueue.transports.amqp import delays
from babelqueue.transports.registry import transport_for
from tests.docs.pages import blocks_of
from tests.upgrade.release import NEW, OLD, ROOT, environment, python, released_tree

TREE = released_tree()
PAGES = {page.name: page.read_text() for page in [TREE / "README.md", *TREE.glob("docs/*.md")]}
SHELLS = ("sh", "console")
EXAMPLE_SERVERS = {
    "redis": r"redis://localhost(:6379)?(/0)?",
    "rabbitmq": r"amqp://guest:guest@localhost(:5672)?/?",
    "kafka": r"kafka://localhost:9092",
    "sqs": r"sqs://eu-west-1",
}
ON_THIS_MACHINE = {"replicas=3": "replicas=1", "--http-port 9100": "--http-port 0"}


class Break(NamedTuple):
    page: str
    listed_as: str
    """Words of its row in the changelog."""
    before: str
    after: str


OLD_RETRIES = "A message gets 10 attempts"
BREAKS = [
    Break(
        "tutorial.md",
        OLD_RETRIES,
        "app = BabelQueue()",
        "app = BabelQueue(max_attempts=3, retry_backoff=0)",
    ),
    Break("testing.md", OLD_RETRIES, "retry_backoff=60)", "retry_backoff=60, max_attempts=3)"),
    Break(
        "django.md",
        "a publish inside `atomic()` is saved in the transaction",
        "django.setup()\n",
        "django.setup()\nfrom django.core import management; management.call_command('migrate')\n",
    ),
]


def upgraded(name):
    text = PAGES[name]
    for each in BREAKS:
        if each.page == name:
            assert each.before in text
            text = text.replace(each.before, each.after)
    return text


@pytest.fixture
def follow(tmp_path, server_url, empty_redis):
    """Runs a page's blocks in order on today's code, in the release's own scene for that page."""

    def url_of(name):
        return empty_redis if name == "redis" else server_url(name)

    def localised(text):
        for name, example in EXAMPLE_SERVERS.items():
            if re.search(example, text):
                text = re.sub(example, url_of(name), text)
        text = text.replace("localhost 6379", empty_redis.split("/")[2].replace(":", " "))
        for example, here in ON_THIS_MACHINE.items():
            text = text.replace(example, here)
        return text

    def follow(name, markdown):
        program = "import pathlib, tests.docs.scenes, tests.docs.shell\n"
        program += f"scene = tests.docs.scenes.SCENES.get({name!r})\n"
        program += f"scene and scene({{'redis': {empty_redis!r}}}.get)\n"
        for language, text in blocks_of(markdown):
            if language in SHELLS:
                program += f"tests.docs.shell.{language}({localised(text)!r})\n"
            elif language == "python":
                text = localised(text)
                if named := re.match(r"# (\S+\.py)\n", text):
                    (tmp_path / named[1]).parent.mkdir(exist_ok=True)
                    program += f"pathlib.Path({named[1]!r}).write_text({text!r})\n"
                program += text
        (tmp_path / "page.py").write_text(program)
        run_page(tmp_path)

    return follow


def run_page(folder):
    env = environment(NEW)
    env["PYTHONPATH"] += f"{os.pathsep}{TREE}"
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    env |= {"BABELQUEUE_CONFIG": str(folder / "config.toml"), "PYTHONUNBUFFERED": "1"}
    command, log = [sys.executable, "page.py"], folder / "page.log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, cwd=folder, env=env, stdout=output, stderr=output, start_new_session=True
        ) as page,
    ):
        try:
            status = page.wait()
        finally:  # A test that times out must leave no worker behind.
            with suppress(ProcessLookupError):
                os.killpg(page.pid, signal.SIGKILL)
    assert status == 0, log.read_text()[-3_000:]


def has_code(name):
    return any(block.language in ("python", *SHELLS) for block in blocks_of(PAGES[name]))


@pytest.mark.parametrize("name", sorted(filter(has_code, PAGES)))
def test_a_page_still_runs(name, follow):
    follow(name, upgraded(name))


@pytest.mark.parametrize("listed", BREAKS, ids=lambda listed: listed.page)
def test_each_break_is_real_and_in_the_changelog(listed, follow):
    assert listed.listed_as in (ROOT / "CHANGELOG.md").read_text()
    with pytest.raises(AssertionError):
        follow(listed.page, PAGES[listed.page])


def other_blocks(opening):
    blocks = [block.text for page in PAGES.values() for block in blocks_of(page)]
    found = [text for text in blocks if re.match(opening, text)]
    assert found
    return found


def test_its_urls_are_still_accepted():
    for url in " ".join(other_blocks(r"[\w+]+://")).split():
        transport_for(url).close()  # It parses the URL, and connects to nothing.


def test_its_envelopes_are_still_sound():
    for body in map(str.strip, other_blocks(r'\{"job"')):
        assert EnvelopeCodec.accepts(EnvelopeCodec.decode(body))
        assert EnvelopeCodec.encode(EnvelopeCodec.decode(body)) == body


def retry_and_dead_letter(url):
    with BabelQueue(url, queue="orders", max_attempts=2, retry_backoff=0.1) as app:
        app.register("urn:x", lambda data: 1 / 0)
        app.publish("urn:x", {}, delay=0.1)
        assert app.run(max_messages=2, timeout=None) == 2
        assert app.stats().dead == 1
        assert redrive(app.transport, "orders.dlq").redriven == 1
        app.transport.admin.purge("orders")
        assert app.stats().ready == 0


def test_its_redis_user_can_still_do_the_work(empty_redis):
    (rule,) = other_blocks("ACL SETUSER")
    with redis.Redis.from_url(empty_redis) as client:
        client.execute_command(*rule.split())
    retry_and_dead_letter(empty_redis.replace("//", "//babelqueue:PASSWORD@"))


def test_its_rabbitmq_permissions_cover_the_new_delay_queues():
    (pattern,) = other_blocks(r"\^\(orders")
    for name in delays.due_queue_of("orders"), delays._name(0), delays._name(-1), delays._RENEWED:
        assert re.search(pattern.strip(), name)


def test_every_name_that_it_shows_still_exists():
    program = Path(__file__).with_name("shown_names.py")
    old, new = (set(python(version, program, TREE).split()) for version in (OLD, NEW))
    assert {
        "babelqueue.BabelQueue.publish_many",
        "babelqueue.BabelQueue(retry_jitter=)",
        "babelqueue.exceptions.BusyError",
        "babelqueue.kafka_retry.RetryReinjector",
        "babelqueue/dead/redrive/--all",
    } <= old
    # The manual's `wrap` is that of the modules `schema` and `idempotency`.
    gone = [name for name in old - new if "EncryptedFields.wrap" not in name]
    assert not gone
