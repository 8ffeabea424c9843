import base64
import tracemalloc


def test_peek_lists_the_next_messages_and_changes_nothing(cli, app):
    ids = app.publish_many("urn:x", [{"n": 2**53 + 1}] * 3)
    before = app.storage.messages("default")
    assert [it["id"] for it in cli.json("peek", "--limit", "2")] == ids[:2]
    assert cli.run("peek", "--limit", "0").stdout.count('{"n":9007199254740993}') == 3
    assert app.storage.messages("default") == before


def test_a_long_listing_is_whole_and_harmless_and_is_not_held(cli, app):
    ids = app.publish_many("urn:\x1b[2J", [{}] * 5_000)
    cli.run("peek")  # imports
    tracemalloc.start()
    try:
        shown = cli.run("peek", "--limit", "0").stdout
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
    assert [line.split()[:2] for line in shown.splitlines()[1:]] == [
        [it, r"urn:\x1b[2J"] for it in ids
    ]


def test_text_that_the_terminal_cannot_encode_is_spelt_out(shell, app):
    message_id = app.publish("urn:x", {"by": "🚚"})
    shell.env["PYTHONIOENCODING"] = "cp1252"
    for command in (["peek"], ["inspect", message_id]):
        assert r"\U0001f69a" in shell.run(*command).stdout


def test_peek_can_list_another_state(cli, app):
    later = app.publish("urn:x", {}, delay=3600)
    assert cli.json("peek") == []
    assert [it["id"] for it in cli.json("peek", "--state", "delayed")] == [later]


def test_a_body_that_is_not_text_is_shown_whole(cli, app):
    app.transport.publish("default", b"\xff\x00")
    (shown,) = cli.json("peek")
    assert (base64.b64decode(shown["body"]), shown["body_encoding"]) == (b"\xff\x00", "base64")
    assert r"\xff\x00" in cli.run("peek").stdout


def test_inspect_finds_a_message_in_any_state(cli, app):
    dead, later = app.publish("urn:x", {}), app.publish("urn:x", {}, delay=3600)
    app.register("urn:unused", lambda data: None)
    app.run(max_messages=1)
    assert cli.json("inspect", dead)["state"] == "dead"
    assert cli.json("inspect", later)["state"] == "delayed"
    assert "due at" in cli.run("inspect", later).stdout
    assert "'nope'" in cli.error("inspect", "nope", status=1)
