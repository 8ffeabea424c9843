import json
import socket
import subprocess
import tracemalloc

import pytest

from babelqueue.transports.registry import transport_for
from tests.support import FRAGILE_DATA, wait_until


def test_it_prints_the_id_of_the_message_that_it_stored(shell, broker):
    done = shell.run("publish", "urn:shop:created", '{"name": "Zoë"}')
    envelope = json.loads(broker.pop("default").body)
    assert (done.stdout, done.stderr) == (envelope["meta"]["id"] + "\n", "")
    assert (envelope["job"], envelope["data"]) == ("urn:shop:created", {"name": "Zoë"})


@pytest.mark.parametrize(
    "data",
    [
        '{"id":9007199254740993,"big":123456789012345678901234567890}',
        '{"n":[0.1234567890123456789,{"m":1.10},1E+2,-0,1e-400]}',
        '{"n":0.1234567890123456789,"coupon":null}',
        '{"n":[1.10,1E+2,-0.0,1e-400,-18446744073709551617],"day":"2024-01-02"}',
    ],
)
def test_numbers_travel_digit_for_digit(cli, broker, data):
    cli.run("publish", "urn:x", data.replace(",", " ,\n "))
    assert f'"data":{data},' in broker.pop("default").body


def test_a_delayed_message_is_not_ready_yet(shell, broker):
    shell.run("publish", "urn:x", "{}", "--queue", "later", "--delay", "3600")
    counts = broker.admin.count("later")
    assert (counts.ready, counts.delayed) == (0, 1)


def test_the_url_option_beats_the_environment(shell, redis_url, queue):
    shell.env["BABELQUEUE_URL"] = "sqlite:///unused.db"
    message_id = shell.run("publish", "urn:x", "{}", "--url", redis_url, "--queue", queue).stdout
    with transport_for(redis_url) as redis:
        assert message_id.strip() in redis.pop(queue).body


def test_the_environment_names_the_broker(shell):
    shell.env["BABELQUEUE_URL"] = "sqlite:///chosen.db"
    shell.run("publish", "urn:x", "{}")
    assert [path.name for path in shell.folder.glob("*.db")] == ["chosen.db"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["urn:x", "{order_id: 7}"], "not JSON"),
        (["urn:x", "[]"], "not a JSON object"),
        (["urn:x", '{"n": NaN}'], "NaN"),
        (["urn:x", '{"n": 1e400}'], "too large"),
        (["urn:x", r'{"s": "\ud800"}'], "lone surrogate"),
        (["urn:x", "[" * 100_000], "nests deeper"),
        ([" ", "{}"], "needs a URN"),
        (["urn:x", "{}", "--delay", "-1"], "delay"),
        (["urn:x", "{}", "--delay", "nan"], "delay"),
        (["urn:x", "{}", "--url", "127.0.0.1:6379"], "must start with"),
        (["urn:x", "{}", "--url", "memory://"], "would lose"),
        (["urn:x", "{}", "--header", "nameless"], "NAME=VALUE"),
        (["urn:x", "{}", "--meta", "id=7"], "id"),
        (["urn:x", "{}", "--file", "-"], "not both"),
        (["urn:x", "--file", "-", "--id", "7"], "one message"),
        (["urn:x", "--file", "absent.jsonl"], "No such file"),
        (["--raw", '{"data": {}}'], "no URN"),
        (["--raw", "urn:x", "{}"], "its own URN"),
    ],
)
def test_bad_input_is_misuse_and_sends_nothing(cli, broker, arguments, cause):
    assert cause in cli.error("publish", *arguments, status=2)
    assert broker.pop("default", timeout=0) is None


def test_a_broker_that_is_down_is_a_failure_without_the_password(shell):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"redis://:hunter2@127.0.0.1:{not_listening.getsockname()[1]}/0"
        error = shell.error("publish", "urn:x", "{}", "--url", url, status=1)
    assert "127.0.0.1" in error
    assert "hunter2" not in error


def stored_data(broker):
    return [json.loads(it.body)["data"] for it in broker.storage.messages("default")]


def test_options_reach_the_message(cli, app):
    arguments = "--id mine --priority 5 --ttl 1h --header a=b=c --meta tenant=7 --trace-id t"
    assert cli.json("publish", "urn:x", "{}", *arguments.split())["id"] == "mine"
    stored = app.storage.inspect("default", "mine")
    assert (stored.priority, stored.headers) == (5, {"a": "b=c"})
    assert stored.expires_at == pytest.approx(stored.enqueued_at + 3600, abs=5)
    envelope = json.loads(stored.body)
    assert (envelope["trace_id"], envelope["meta"]["tenant"]) == ("t", "7")


def test_a_repeat_prints_the_first_id(cli):
    first, second = (cli.json("publish", "urn:x", "{}", "--dedupe-key", "k") for _ in range(2))
    assert (first["published"], second["published"], second["id"]) == (1, 0, first["id"])


@pytest.mark.parametrize("read_bytes", [1, 2**18])
@pytest.mark.parametrize(
    "text",
    [
        '{"n":1}\n{"s":"é\u2028]"}\n',
        '\ufeff{"n":1}\r\n\r\n \t\r\n{"s":"é\u2028]"}',
        '{"n":1}\r{"s":"é\u2028]"}\r',
        '[{"n":1},{"s":"é\u2028]"}]',
        '\ufeff\r\n[\r\n {\r\n  "n": 1\r\n },\r\n {"s":"é\u2028]"}\r\n]\r\n',
        '{\n  "n": 1\n}\n{\n  "s": "é\u2028]"\n}\n',
    ],
)
def test_a_file_gives_the_same_messages_however_it_was_saved(
    cli, broker, monkeypatch, text, read_bytes
):
    monkeypatch.setattr("babelqueue.cli.publishing.json_files._READ_BYTES", read_bytes)
    (cli.folder / "f").write_bytes(text.encode())
    assert cli.json("publish", "urn:x", "--file", "f")["published"] == 2
    assert stored_data(broker) == [{"n": 1}, {"s": "é\u2028]"}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"{}\n" * 2_500 + b"\n{oops}\n", "line 2502: the data is not JSON"),
        (b'{}\n{"s":"\xe9"}', "line 2: the data is not UTF-8"),
        ("{}\n".encode("utf-16"), "line 1: the data is not UTF-8"),
        (b"[{},\n7]", "line 2: the data is not a JSON object"),
        (b'[{},\n{\n"a":}]', "line 3: it is not JSON"),
        (b"[{},\n{}", "line 2: the array needs"),
        (b"[{}]\n[{}]", "line 2: there is more"),
        (b"{}\n{},{}\n", "line 2: the data is not JSON"),
        (b'{}\n{"a": {\n{}\n', "line 2: the data is not JSON"),
        (b'{}\n\n{\n"a":1}\n{}\n{"s":"\\ud800"}', "line 6: /data/s has a lone surrogate"),
        (b'{}\n{"n":' + b"9" * 400 + b"}", "line 2: "),
    ],
    ids=range(11),
)
def test_a_bad_line_is_named_and_nothing_is_sent(cli, broker, content, cause):
    (cli.folder / "f").write_bytes(content)
    error = cli.error("publish", "urn:x", "--file", "f", status=2)
    assert cause in error
    assert "nothing was sent" in error
    assert stored_data(broker) == []


def test_a_file_is_held_to_the_size_limit_message_by_message(cli, broker):
    line = json.dumps({"s": "x" * 2**20}) + "\n"
    (cli.folder / "f").write_text(line + json.dumps({"s": "x" * (2**24 - 100)}))
    assert "line 2" in cli.error("publish", "urn:x", "--file", "f", status=2)
    assert stored_data(broker) == []


def test_a_pipe_is_sent_as_it_comes_and_its_error_says_how_far_it_got(shell, broker):
    process = shell.start("publish", "urn:x", stdin=subprocess.PIPE)
    print('{"n":1}', file=process.stdin, flush=True)
    wait_until(lambda: stored_data(broker))
    _, error = process.communicate('{"n":2}\noops\n{"n":4}\n', timeout=60)
    assert process.returncode == 2
    assert "line 3" in error
    assert "2 sent" in error
    assert stored_data(broker) == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize("shape", ["{}\n{}", "[{},{}]"])
def test_memory_does_not_grow_with_the_file(cli, shape):
    opening, separator, closing = shape.split("{}")
    lines = separator.join([json.dumps({"s": "x" * 2_000})] * 10_000)
    (cli.folder / "f").write_text(opening + lines + closing)
    cli.run("publish", "urn:x", "{}")  # imports
    tracemalloc.start()
    try:
        cli.run("publish", "urn:x", "--file", "f")
        assert tracemalloc.get_traced_memory()[1] < len(lines) / 2
    finally:
        tracemalloc.stop()


def test_raw_envelopes_are_sent_byte_for_byte(cli, broker):
    body = b'{"job": "urn:x", "data":' + FRAGILE_DATA + b"}"
    cli.run("publish", "--raw", input=body + b"\r\n")
    assert broker.storage.messages("default")[0].body == body
