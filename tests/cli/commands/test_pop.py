import pytest


def test_a_receipt_settles_its_message_once(cli, app):
    message_id = app.publish("urn:x", {})
    first = cli.json("pop")
    assert (first["id"], app.stats().in_flight) == (message_id, 1)
    cli.run("release", first["receipt"])
    second = cli.json("pop")
    assert second["body"] == first["body"]
    assert "settled already" in cli.error("ack", first["receipt"], status=1)
    assert "another --queue" in cli.error("ack", second["receipt"], "--queue", "other", status=1)
    cli.run("ack", second["receipt"])
    assert app.storage.messages("default") == []


def test_an_ack_frees_the_next_message_with_that_key(cli, app):
    _, following = app.publish_many("urn:x", [{}, {}], key="k")
    cli.run("ack", cli.json("pop")["receipt"])
    assert cli.json("pop", "--wait", "0")["id"] == following


def test_a_release_can_be_delayed(cli, app):
    app.publish("urn:x", {})
    cli.run("release", cli.json("pop")["receipt"], "--delay", "1h")
    assert app.stats().delayed == 1


def test_a_message_that_could_not_be_printed_is_not_removed(shell, app):
    app.publish("urn:x", {"s": "x" * 2**20})
    process = shell.start("pop", "--ack")
    process.stdout.close()
    assert process.wait(30) == 1
    assert app.stats().ready == 1


def test_an_empty_queue_is_a_failure(cli, app):
    assert "no message" in cli.error("pop", status=1)


@pytest.mark.parametrize("receipt", ["", "abcd", "not a receipt"])
def test_nonsense_is_no_receipt(cli, app, receipt):
    assert "RECEIPT" in cli.error("ack", receipt, status=2)
