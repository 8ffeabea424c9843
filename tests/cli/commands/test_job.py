import pytest

from babelqueue import Reject, current_job

pytestmark = pytest.mark.usefixtures("patient_with_the_store")


@pytest.fixture
def ran(app):
    ran = []

    @app.handler("urn:x", track=True)
    def handle(data):
        ran.append(data)
        current_job().progress(1500, 2000, "rows \x1b[2J")
        if "error" in data:
            raise Reject(data["error"])

    return ran


def test_a_failed_job_is_shown_as_text_and_cannot_be_cancelled(cli, app, ran):
    id = cli.json("publish", "urn:x", '{"error": "no\\u001b[2J stock"}', "--track")["id"]
    assert cli.json("job", "show", id)["state"] == "queued"
    app.run(max_messages=1)
    status = cli.json("job", "show", id)
    assert (status["state"], status["attempts"], status["urn"]) == ("failed", 1, "urn:x")
    assert status["enqueued_at"] <= status["finished_at"]
    shown = cli.run("job", "show", id).stdout
    assert r"no\x1b[2J stock" in shown and r"1,500 of 2,000 rows \x1b[2J" in shown
    assert "already failed" in cli.error("job", "cancel", id, status=1)


def test_a_cancelled_job_never_runs(cli, app, ran):
    id = app.publish("urn:x", {})
    assert cli.json("job", "cancel", id) == {"id": id, "state": "cancelled"}
    assert app.run(max_messages=1) == 1
    assert ran == []


@pytest.mark.parametrize("command", ["show", "cancel"])
def test_an_unknown_id_is_a_failure(cli, app, command):
    assert "has no status" in cli.error("job", command, "typo", status=1)


def test_publish_debounces(cli, app, ran):
    for number in range(3):
        cli.run("publish", "urn:x", f'{{"n": {number}}}', "--debounce-key", "k")
    app.run(max_messages=3)
    assert ran == [{"n": 2}]


def test_a_raw_envelope_can_be_tracked_but_not_debounced(cli, app):
    body = '{"job":"urn:x","data":{},"meta":{"id":"a1"}}'
    cli.run("publish", "--raw", "--track", input=body)
    assert cli.json("job", "show", "a1")["state"] == "queued"
    assert "--raw" in cli.error("publish", "--raw", body, "--debounce-key", "k", status=2)
