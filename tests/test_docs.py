"""Every fenced block of the manual is run or checked.

A page's Python, `sh` and `console` blocks run in order, as one program, in a scratch folder.
"""

import functools
import inspect
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from babelqueue import BabelQueue, current_job
from babelqueue.core.hooks import Event, NewMessage
from babelqueue.core.routes import HandlerOptions
from babelqueue.jobs.schedules.options import ScheduleOptions
from babelqueue.publishing.options import PublishOptions
from tests.docs.checks import check_for
from tests.docs.pages import PAGES, ROOT, blocks_of
from tests.docs.scenes import SCENES
from tests.servers import unavailable
from tests.servers.redis import RedisServer

EXAMPLE_SERVERS = {
    "redis": r"redis://localhost(:6379)?(/0)?",
    "postgres": r"postgresql://shop:secret@localhost/shop",
    "rabbitmq": r"amqp://guest:guest@localhost(:5672)?/?",
    "kafka": r"kafka://localhost:9092",
    "sqs": r"sqs://eu-west-1",
}
ON_THIS_MACHINE = {"replicas=3": "replicas=1", "--http-port 9100": "--http-port 0"}
SHELLS = ("sh", "console")


@pytest.fixture
def server_url(server_url, tmp_path):
    """Pages share names such as `orders`, so each gets a Redis of its own."""
    with ExitStack() as running:

        @functools.cache
        def url_of(name):
            if name != "redis":
                return server_url(name)
            return running.enter_context(RedisServer(tmp_path / "redis")).url

        yield url_of


@pytest.fixture
def follow(tmp_path, server_url, monkeypatch):
    """Does all that a page's text says, in the test's own folder."""
    monkeypatch.chdir(tmp_path)
    for name in ("URL", "QUEUE", "DEAD_LETTER_QUEUE"):
        monkeypatch.delenv(f"BABELQUEUE_{name}", raising=False)
    monkeypatch.setenv("BABELQUEUE_CONFIG", str(tmp_path / "config.toml"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")

    def follow(markdown):
        program = ""
        for block in blocks_of(markdown):
            if block.language in ("python", *SHELLS):
                program += as_python(block.language, localised(block.text, server_url))
            else:
                check_for(block)(block.text, server_url)
        Path("page.py").write_text(program)
        run_page()

    return follow


def run_page():
    command = [sys.executable, "page.py"]
    with (
        open("page.log", "w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True) as page,
    ):
        try:
            status = page.wait()
        finally:  # a test that times out must leave no worker behind
            with suppress(ProcessLookupError):
                os.killpg(page.pid, signal.SIGKILL)
    assert status == 0, Path("page.log").read_text()[-5_000:]


def localised(text, server_url):
    for name, example in EXAMPLE_SERVERS.items():
        if re.search(example, text):
            text = re.sub(example, server_url(name), text)
    if "localhost 6379" in text:
        host_and_port = server_url("redis").split("/")[2].replace(":", " ")
        text = text.replace("localhost 6379", host_and_port)
    for example, here in ON_THIS_MACHINE.items():
        text = text.replace(example, here)
    return text


def as_python(language, text):
    if language in SHELLS:
        for program in re.findall(r"\b(jq|php|make) ", text):
            if not shutil.which(program):
                unavailable(f"needs {program}")
        return f"import tests.docs.shell; tests.docs.shell.{language}({text!r})\n"
    # A block that opens with a file's name is also saved there, for the commands that follow.
    if named := re.match(r"# (\S+\.py)\n", text):
        Path(named[1]).parent.mkdir(exist_ok=True)
        return f"import pathlib; pathlib.Path({named[1]!r}).write_text({text!r})\n{text}"
    return text


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks_of(page.read_text())], ids=lambda page: page.name
)
def test_every_block_on_a_page_works(page, follow, server_url):
    if page.name in SCENES:
        SCENES[page.name](server_url)
    follow(page.read_text())


@pytest.mark.parametrize(
    ("markdown", "complaint"),
    [
        ("```yaml\nkey: value\n```", "nothing checks this block"),
        ("1. Step\n\n   ```sh\n   false | true\n   true\n   ```", "status 1"),
        ("```sh\nbabelqueue worker absent:app\n```", "ended by itself"),
        ("```console\n$ echo one two\none … three\n```", "but it printed"),
        ("```sh\nmake absent\n```", "status 2"),
    ],
    ids=["unknown kind", "failed command", "dead worker", "other output", "no such target"],
)
def test_a_wrong_block_is_caught(follow, markdown, complaint):
    with pytest.raises(AssertionError, match=complaint):
        follow(markdown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_on_a_page_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in headings]


def names_in_the_reference(heading):
    """The first cell of each row, in the tables under that heading."""
    reference = (ROOT / "docs/reference/api.md").read_text()
    section = reference.split(f"\n## `{heading}`\n")[1].split("\n## ")[0]
    return sorted(re.findall(r"^\| `(\w+)` \|", section, re.M))


def parameters_of(function):
    return inspect.signature(function).parameters.keys() - {"self"}


@pytest.mark.parametrize(
    ("heading", "options"),
    [
        ("BabelQueue", parameters_of(BabelQueue)),
        ("publish", PublishOptions.__optional_keys__),
        ("schedule", ScheduleOptions.__optional_keys__),
        ("handler", HandlerOptions.__optional_keys__),
        ("run", parameters_of(BabelQueue.run) | parameters_of(BabelQueue.serve)),
        ("receive", parameters_of(BabelQueue.receive)),
    ],
    ids=["BabelQueue", "publish", "schedule", "handler", "run", "receive"],
)
def test_the_reference_has_a_row_for_each_option_and_no_other(heading, options):
    assert names_in_the_reference(heading) == sorted(options)


@pytest.mark.parametrize(
    ("heading", "fields"),
    [
        ("current_job()", [name for name in dir(current_job()) if not name.startswith("_")]),
        ("Event", Event.__struct_fields__),
        ("NewMessage", NewMessage.__struct_fields__),
    ],
    ids=["current_job", "Event", "NewMessage"],
)
def test_the_reference_has_a_row_for_each_field_and_no_other(heading, fields):
    assert names_in_the_reference(heading) == sorted(fields)


def test_the_reference_has_a_row_for_each_member_of_meta_and_no_other():
    seen = []

    def note_and_stop(data, meta):
        seen.extend(meta)
        app.stop()

    with BabelQueue("memory://", subscribers={"default": ["billing"]}) as app:
        app.register("urn:x", note_and_stop)
        # A subscriber's copy of a debounced message has every optional member.
        app.publish("urn:x", {}, debounce_key="k")
        app.run("default.billing", handle_signals=False)
    assert names_in_the_reference("meta") == sorted(seen)
