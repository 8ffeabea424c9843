import json
import signal


def test_stats_cover_every_queue_in_the_file(cli, app):
    app.publish_many("urn:x", [{}, {}], queue="orders")
    app.publish("urn:x", {}, queue="orders", delay=3600)
    app.publish("urn:x", {}, queue="emails.dlq")
    emails, orders = cli.json("stats")
    assert (emails["queue"], emails["dead"]) == ("emails", 1)
    assert (orders["ready"], orders["delayed"], orders["in_flight"]) == (2, 1, 0)
    assert cli.run("stats").stdout.splitlines()[-1].split()[:5] == ["orders", "2", "1", "0", "0"]


def test_size_is_one_number(cli, app):
    app.publish_many("urn:x", [{}] * 1_200)
    app.publish("urn:x", {}, delay=3600)
    assert cli.run("size").stdout == "1200\n"
    assert cli.run("size", "--state", "ready", "--state", "delayed").stdout == "1201\n"


def test_watch_gives_rates_and_a_trend_until_interrupted(shell, app):
    process = shell.start("stats", "--watch", "--json", "--interval", "0.05")
    readings = (json.loads(line)[0] for line in process.stdout)
    assert next(readings)["ready_per_second"] is None
    app.publish_many("urn:x", [{}] * 5)
    grown = next(it for it in readings if it["ready"])
    assert grown["ready_per_second"] > 0
    assert grown["trend"][-2:] == [0, 5]
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 0
