"""The release and today's code on one queue: one after the other, and side by side."""

import json
import time
from contextlib import closing
from itertools import chain, repeat

import pytest

from tests.contract.brokers import BROKERS
from tests.support import wait_until
from tests.upgrade.live.deployment import LONG_LEASE, Deployment, finished_envelope
from tests.upgrade.live.program import DATA, WAIT, WRITTEN_DATA
from tests.upgrade.release import NEW, OLD

pytestmark = pytest.mark.timeout(400)
both_ways = pytest.mark.parametrize(
    ("writer", "reader"), [(OLD, NEW), (NEW, OLD)], ids=["upgrade", "rollback"]
)


@pytest.fixture(params=["sqlite", "redis", "laravel", "rabbitmq", "kafka", "kafka-tiers", "sqs"])
def site(request, server_url, queue, tmp_path):
    kind = BROKERS[request.param.partition("-")[0]]
    broker = kind(server_url(kind.server) if kind.server else kind.address_in(tmp_path))
    with closing(Deployment(request.param, broker, queue, tmp_path)) as site:
        site.command(OLD, "setup")
        yield site


def assert_only_these_died(site, doomed):
    letters = site.dead_letters()
    assert letters.keys() == set(doomed)
    for letter in letters.values():
        assert "for good" in letter.error
        assert WRITTEN_DATA.encode() in letter.body


@both_ways
def test_one_version_finishes_what_the_other_left(site, writer, reader):
    plain = "plain", {"headers": site.headers}
    once = finished_envelope("once")
    outage = site.flag("outage")

    # A worker that is stopped leaves retries, a dead letter, and finished messages behind them.
    key = {"key": "a"} if site.broker.server == "kafka" else {}
    flaky, doomed, rejected, *finished, charged = site.publish(
        writer,
        ("flaky", {"headers": site.headers, **key}),
        finished_envelope("doomed"),
        ("rejected", {"headers": site.headers}),
        *[("plain", {"headers": site.headers, **dict.fromkeys(key, f"{n}")}) for n in range(8)],
        once,
    )
    worker = site.start_worker(writer, LONG_LEASE)
    site.wait_for("failed", [flaky, doomed])
    site.wait_for("done", [*finished, charged])
    site.wait_for_dead([rejected])
    site.stop(worker)

    # One that is killed leaves a reservation.
    hang = site.flag(f"hang-{writer}")
    (abandoned,) = site.publish(writer, ("hanging", {"headers": site.headers}))
    worker = site.start_worker(writer)
    wait_until(lambda: not hang.exists(), timeout=90)
    site.kill(worker)

    published_at, delay = time.time(), {"delay": WAIT} if site.has_delays else {}
    ready, delayed, _ = site.publish(writer, plain, ("plain", plain[1] | delay), once)
    outage.unlink()

    assert site.call(reader, "redrive_rejected") == "1\n"
    site.start_reinjector(reader)
    worker = site.start_worker(reader, LONG_LEASE)
    site.wait_for("done", [flaky, rejected, abandoned, ready, delayed])
    wait_until(lambda: site.journal("done", charged)[1:], timeout=90)
    site.wait_for_dead([doomed])
    site.stop(worker)

    assert_only_these_died(site, [doomed])
    for entry in site.journal():
        assert entry["data"] == DATA
        assert entry["id"] in (doomed, charged) or entry["headers"].items() >= site.headers.items()
    for id in flaky, rejected, abandoned, ready, delayed:
        assert [it["version"] for it in site.journal("done", id)] == [reader]
    for id in finished:
        assert [it["version"] for it in site.journal("done", id)] == [writer]
    assert [it["version"] for it in site.journal("charged")] == [writer]
    assert [it["result"] for it in site.journal("done", charged)] == [{"charged by": writer}] * 2

    first, *later = site.journal(id=flaky)
    resumed = next(it for it in later if it["version"] == reader)
    least_wait = WAIT - site.broker.delay_step - 0.01
    assert resumed["attempts"] >= 1
    assert resumed["at"] >= first["at"] + least_wait
    assert not delay or site.journal("done", delayed)[0]["at"] >= published_at + least_wait


def test_both_versions_share_a_queue_and_one_of_each_is_killed(site):
    workers = {version: site.start_worker(version) for version in (OLD, NEW)}
    for version in workers:
        site.start_reinjector(version)
    healthy, doomed, charged = [], [], []

    def publish_duplicates():
        messages = [finished_envelope("once") for _ in range(8)]
        charged.extend(site.publish(OLD, *messages))
        site.publish(NEW, *messages)
        wait_until(lambda: all(site.journal("done", id)[1:] for id in charged[-8:]), timeout=90)

    def skipped_after_the_other():
        done = site.journal("done")
        return {it["version"] for it in done if it["result"] != {"charged by": it["version"]}}

    def publish_a_mix():
        for version in workers:
            *others, last = site.publish(
                version,
                ("plain", {"delay": 1} if site.has_delays else {}),
                ("flaky", {}),
                *[("hanging", {})] * 6,
                finished_envelope("doomed"),
            )
            healthy.extend(others)
            doomed.append(last)

    wait_until(lambda: publish_duplicates() or skipped_after_the_other() == {OLD, NEW}, timeout=120)
    for version in workers:
        hang = site.flag(f"hang-{version}")
        wait_until(lambda hang=hang: publish_a_mix() or not hang.exists(), timeout=120)
        site.kill(workers[version])
        workers[version] = site.start_worker(version)
    site.wait_for("done", healthy)
    site.wait_for_dead(doomed)
    for worker in workers.values():
        site.kill(worker)

    assert_only_these_died(site, doomed)
    assert all(entry["data"] == DATA for entry in site.journal())
    assert sorted(it["id"] for it in site.journal("charged")) == sorted(charged)
    for charge in site.journal("charged"):
        results = [it["result"] for it in site.journal("done", charge["id"])]
        assert all(result == {"charged by": charge["version"]} for result in results)


@pytest.mark.parametrize("site", ["sqlite", "redis", "laravel", "rabbitmq", "kafka"], indirect=True)
@pytest.mark.parametrize(
    "first_workers",
    [[OLD, NEW, OLD, NEW, OLD], [NEW, NEW, NEW, NEW, NEW, OLD]],
    ids=["in turn", "old after five deaths"],
)
def test_a_message_that_kills_workers_is_the_only_dead_letter(site, first_workers):
    fatal, *healthy = site.publish(OLD, ("fatal", {}), *[("slow", {})] * 3)
    versions = chain(first_workers, repeat(NEW))
    worker = site.start_worker(next(versions), concurrency=64)

    def is_over():
        nonlocal worker
        if worker.poll() is not None:
            worker = site.start_worker(next(versions), concurrency=64)
        time.sleep(0.2)
        return site.app.stats().dead

    wait_until(is_over, timeout=300)
    site.wait_for_dead([fatal])
    site.wait_for("done", healthy)
    assert len(site.journal("died")) >= 5
    assert list(site.dead_letters()) == [fatal]


@both_ways
@pytest.mark.parametrize("site", ["sqlite", "redis", "laravel", "sqs"], indirect=True)
def test_a_receipt_from_one_version_settles_in_the_other(site, writer, reader):
    def pop():
        return json.loads(site.command(writer, "pop", "--json"))["receipt"]

    site.publish(writer, ("plain", {}))
    site.command(reader, "release", pop())
    assert site.app.stats().ready == 1
    site.command(reader, "ack", pop())
    stats = site.app.stats()
    assert (stats.ready, stats.in_flight) == (0, 0)
