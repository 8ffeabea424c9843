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
