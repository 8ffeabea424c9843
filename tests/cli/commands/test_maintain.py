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
