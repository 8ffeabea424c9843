import json
import time

import pytest

from babelqueue import BabelQueue, current_job
from babelqueue.testing import drain

pytestmark = pytest.mark.usefixtures("patient_with_the_store")

URL, STATE = "sqlite:///queue.db", "sqlite:///state.db"
WHERE = "--url", URL, "--state", STATE


@pytest.fixture
def app(cli):
    with BabelQueue(URL, state=STATE) as app:
        app.stats()  # These two create the files, which a command does not.
        app.resume()
        yield app


def test_it_lists_the_last_and_next_runs(cli, app):
    assert "No schedules" in cli.run("schedules", *WHERE).stdout
    app.schedule("nightly", "urn:report", cron="30 2 * * *", tz="Europe/Berlin")
    app.schedule("cleanup", "urn:cleanup", every=300)
    app.features.scheduler(lambda: time.time() - 3 * 86_400).turn()
    assert cli.run("schedules", *WHERE).stdout.count("no worker for 3d") == 2
    app.features.scheduler().turn()
    cleanup, nightly = json.loads(cli.run("schedules", *WHERE, "--json").stdout)
    assert cleanup["next_at"] - cleanup["last_at"] == 300_000
    assert (nightly["cron"], nightly["tz"], nightly["is_active"]) == (
        "30 2 * * *",
        "Europe/Berlin",
        True,
    )
    table = cli.run("schedules", *WHERE).stdout
    assert "every 5m" in table
    assert "30 2 * * * Europe/Berlin" in table


def test_it_runs_one_now_without_the_apps_code(cli, app):
    @app.job("urn:report", queue="reports", track=True)
    def report(data):
        return [data, current_job().headers]

    app.schedule("yearly", report, {"kind": "sales"}, cron="0 0 1 1 *", headers={"h": "v"})
    app.features.scheduler().turn()
    (before,) = json.loads(cli.run("schedules", *WHERE, "--json").stdout)
    run_id = json.loads(cli.run("schedules", "run", "yearly", *WHERE, "--json").stdout)["id"]
    assert app.job_handle(run_id).status().state == "queued"
    assert drain(app) == 1
    assert app.job_handle(run_id).result(1) == [{"kind": "sales"}, {"h": "v"}]
    (after,) = json.loads(cli.run("schedules", *WHERE, "--json").stdout)
    assert (after["last_id"], after["next_at"]) == (run_id, before["next_at"])


def test_a_name_must_mean_one_schedule(cli, app):
    assert "no schedule 'report'" in cli.error("schedules", "run", "report", *WHERE, status=1)
    for queue in "ab":
        with BabelQueue(URL, state=STATE, queue=queue, subscribers={"b": ["x", "y"]}) as other:
            other.schedule("report", "urn:report", cron="0 0 1 1 *")
            other.features.scheduler().turn()
    assert "'a', 'b' each have" in cli.error("schedules", "run", "report", *WHERE, status=2)
    assert "after `run`" in cli.error("schedules", *WHERE, "run", "report", status=2)
    cli.run("schedules", "run", "report", "--queue", "b", *WHERE)
    queues = ["a", *(app.transport.subscriber_queue("b", name) for name in "xy")]
    assert [app.stats(queue).ready for queue in queues] == [0, 1, 1]
