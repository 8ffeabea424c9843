import pytest

from babelqueue.redrive import redrive

POISON = b"\xff not json\x1b[2J"


@pytest.fixture
def ids(app):
    """Three timeouts, a bad address, and poison."""

    @app.handler("urn:shop:pay")
    def pay(data):
        raise TimeoutError(f"order {data['n']} timed out")

    app.register("urn:mail:send", lambda data: data["address"])
    ids = app.publish_many("urn:shop:pay", [{"n": n} for n in range(3)])
    ids.append(app.publish("urn:mail:send", {}))
    app.transport.publish("default", POISON)
    app.run(max_messages=5)
    return ids


@pytest.mark.parametrize(
    ("filters", "count"),
    [
        ("", 5),
        ("--urn urn:shop:pay", 3),
        ("--urn urn:*", 4),
        ("--reason poison", 1),
        ("--error TIMED", 3),
        ("--error keyerror --urn urn:shop:pay", 0),
        ("--older-than 1h", 0),
        ("--newer-than 1h", 5),
        ("--error keyerror --limit 1", 1),
    ],
)
def test_filters_choose_dead_letters(cli, ids, filters, count):
    assert len(cli.json("dead", "list", *filters.split())) == count


def test_show_has_the_traceback(cli, ids):
    shown = cli.run("dead", "show", ids[1]).stdout
    assert "Traceback" in shown
    assert "TimeoutError: order 1 timed out" in shown


def test_poison_has_an_id_and_its_original_bytes(cli, ids):
    (poison,) = cli.json("dead", "list", "--reason", "poison")
    assert cli.run("dead", "show", poison["id"], "--raw").stdout_bytes == POISON


def test_the_summary_groups_errors_that_differ_only_in_numbers(cli, ids):
    largest, *others = cli.json("dead", "summary")
    assert (largest["count"], largest["error"]) == (3, "TimeoutError: order # timed out")
    assert [it["count"] for it in others] == [1, 1]


@pytest.mark.parametrize(
    "command", ["list", "show", "summary", "redrive --all --dry-run", "purge --all --dry-run"]
)
def test_looking_changes_nothing(cli, app, ids, command):
    before = app.storage.messages("default.dlq")
    cli.run("dead", *command.split())
    assert app.storage.messages("default.dlq") == before
    assert app.stats().ready == 0


def test_redrive_by_id_by_filter_and_all(cli, app, ids):
    cli.run("dead", "redrive", ids[2])
    cli.run("dead", "redrive", "--error", "keyerror", "--max", "1")
    assert [it.id for it in app.storage.messages("default")] == ids[2:]
    outcome = cli.json("dead", "redrive", "--all", "--to", "again")
    assert (outcome["to"], sum(outcome["left"].values())) == ({"again": 2}, 1)
    assert app.stats().dead == 1


@pytest.mark.parametrize("command", ["redrive", "purge"])
@pytest.mark.parametrize("choice", [[], ["--all", "--urn", "urn:x"], ["--error", ""]])
def test_a_change_needs_one_clear_choice(cli, app, ids, command, choice):
    cli.error("dead", command, *choice, "--yes", status=2)
    assert app.stats().dead == 5


@pytest.mark.parametrize("command", ["show", "redrive", "purge"])
def test_an_unknown_id_is_a_failure(cli, ids, command):
    assert "id nope" in cli.run("dead", command, "nope", status=1).stderr


@pytest.mark.parametrize(("answer", "status", "left"), [("y\n", 0, 2), ("n\n", 1, 5), ("", 1, 5)])
def test_purge_asks_first(cli, app, ids, answer, status, left):
    done = cli.run("dead", "purge", "--urn", "urn:shop:pay", input=answer, status=status)
    assert "Delete 3 dead letters" in done.stderr
    assert app.stats().dead == left


def test_purge_spares_what_failed_while_it_asked(cli, app, ids, monkeypatch):
    def redrive_one_and_fail_another(*_, **__):
        redrive(app.transport, "default.dlq", max=1, to_queue="elsewhere")
        ids.append(app.publish("urn:mail:send", {}))
        return app.run(max_messages=1)

    monkeypatch.setattr("click.confirm", redrive_one_and_fail_another)
    assert cli.json("dead", "purge", "--all")["messages"] == 4
    assert [it["id"] for it in cli.json("dead", "list")] == ids[-1:]


def test_a_work_queue_is_not_purged_as_its_own_dead_letter_queue(cli, app):
    app.publish("urn:x", {})
    cli.error("dead", "purge", "--all", "--yes", "--dead-letter-queue", "default", status=2)
    assert app.stats().ready == 1


def test_purge_with_yes_does_not_ask(cli, app, ids):
    assert cli.json("dead", "purge", ids[0], "--yes")["messages"] == 1
    assert cli.json("dead", "purge", "--all", "--yes")["messages"] == 4
    assert app.stats().dead == 0
