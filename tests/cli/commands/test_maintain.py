def test_purge_deletes_only_when_told_to(cli, app):
    app.publish_many("urn:x", [{}, {}])
    app.publish("urn:x", {}, delay=3600)
    app.publish("urn:x", {}, queue="default.dlq")
    assert cli.json("purge", "--dry-run")["messages"] == 3
    assert "--yes" in cli.run("purge", status=1).stderr
    assert app.stats().ready == 2
    assert "Deleted 3 messages" in cli.run("purge", input="y\n").stdout
    assert (app.stats().ready, app.stats().delayed, app.stats().dead) == (0, 0, 1)


def test_purge_deletes_no_more_than_was_agreed_to(cli, app, monkeypatch):
    app.publish("urn:x", {})
    monkeypatch.setattr("click.confirm", lambda *_, **__: app.publish("urn:x", {}))
    assert "nothing was deleted" in cli.error("purge", status=1)
    assert app.stats().ready == 2


def test_maintain_asks_before_it_removes_messages(cli, app):
    app.publish("urn:x", {})
    app.register("urn:unused", lambda data: None)
    app.run(max_messages=1)
    assert cli.json("maintain")["removed_dead"] == 0
    assert cli.json("maintain", "--keep-dead", "0", "--dry-run")["removed_dead"] == 1
    cli.run("maintain", "--keep-dead", "0", status=1)
    assert "every queue" in cli.error("maintain", "--keep-dead", "0", "--queue", "q", status=2)
    assert app.stats().dead == 1
    assert "Dead letters removed" in cli.run("maintain", "--keep-dead", "0", "--yes").stdout
    assert app.stats().dead == 0


def test_a_backup_is_a_queue_and_replaces_no_file(cli, app):
    app.publish("urn:x", {})
    cli.run("backup", "copy.db")
    assert cli.json("size", "--url", "sqlite:///copy.db") == {"size": 1}
    assert "exists already" in cli.error("backup", "copy.db", status=2)
