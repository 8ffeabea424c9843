import os
from unittest import mock

import pytest

from babelqueue import current_job
from babelqueue.admin.queues import purge
from babelqueue.exceptions import TransportError
from babelqueue.gdpr import AesGcmCipher, EncryptedFields
from babelqueue.jobs.schedules import records
from babelqueue.jobs.tracking.records import RECORDS, JobRecord, job_key
from babelqueue.state.base import Delete, Key, Put
from babelqueue.testing import drain

DAY = 86_400


class Killed(BaseException):
    pass


def before_send(worker, action):
    return mock.patch.object(worker.app.transport, "send", side_effect=action)


def die(fleet, worker, at, fault):
    fleet.now = at
    with fault, pytest.raises(Killed):
        worker.turn()


def test_several_workers_publish_each_tick_once_and_none_for_the_past(fleet_on_each_store):
    fleet = fleet_on_each_store
    fleet.now = 0.5
    fleet.run(9, *[fleet.start(every=2, missed="all") for _ in range(3)])
    assert fleet.ticks == [2, 4, 6, 8]
    assert len({each.summary.id for each in fleet.messages}) == 4


def test_a_tick_whose_worker_died_before_sending_is_sent_by_another(fleet_on_each_store):
    fleet = fleet_on_each_store
    dying, other = fleet.start(every=2, missed="skip"), fleet.start(every=2, missed="skip")
    die(fleet, dying, 2, before_send(dying, Killed))
    fleet.run(9, other)
    assert fleet.ticks == [4, 6, 2, 8]


def test_a_claimed_tick_survives_a_long_downtime_whatever_missed_says(fleet):
    dying = fleet.start(every=3600, missed="skip")
    die(fleet, dying, 3600, before_send(dying, Killed))
    fleet.now = 3 * DAY + 100
    fleet.run(fleet.now + 10, fleet.start(every=3600, missed="skip"))
    assert fleet.ticks == [3600]


def test_a_repeat_has_the_same_bytes_and_a_tracked_job_skips_it(fleet_on_each_store):
    fleet, runs = fleet_on_each_store, []
    apps = [fleet.site.app() for _ in range(2)]
    for app in apps:
        app.handler("urn:report", track=True)(lambda data: runs.append(current_job().id))
    dying, other = (fleet.start(app, every=60) for app in apps)
    die(fleet, dying, 60, killed_after_send(dying))
    fleet.run(70, other)
    first, repeat = fleet.messages
    assert first.body == repeat.body
    assert drain(apps[1], max_messages=2) == 2
    assert runs == [first.summary.id]


def killed_after_send(worker):
    return mock.patch.object(worker.app.middlewares, "published", [mock.Mock(side_effect=Killed)])


def test_a_worker_that_was_frozen_after_its_claim_does_not_send_it_again(fleet):
    frozen, other = fleet.start(every=60), fleet.start(every=60)
    state = frozen.app.features.optional_state()
    commit = state.commit

    def commit_and_freeze(groups, **options):
        outcomes, state.commit = commit(groups, **options), commit
        fleet.run(130, other)
        return outcomes

    fleet.now, state.commit = 60, commit_and_freeze
    frozen.turn()
    fleet.run(185, frozen, other)
    assert fleet.ticks == [60, 120, 180]


def test_a_worker_that_was_frozen_in_its_send_repeats_the_id_and_undoes_nothing(fleet):
    frozen, other = fleet.start(every=60), fleet.start(every=60)
    fleet.now = 60
    with before_send(frozen, lambda messages: fleet.run(130, other)):
        frozen.turn()
    fleet.run(185, frozen, other)
    assert fleet.ticks == [60, 120, 60, 180]
    assert fleet.messages[0].body == fleet.messages[2].body


@pytest.mark.parametrize(
    ("missed", "caught_up"), [("once", [600]), ("skip", []), ("all", [360, 480, 600])]
)
def test_a_broker_outage_keeps_the_claimed_tick_and_misses_the_rest(fleet, missed, caught_up):
    worker = fleet.start(every=120, missed=missed)
    fleet.run(239, worker)
    with before_send(worker, TransportError("away")):
        fleet.run(250, worker)
        fleet.now = 670
        fleet.run(680, worker)
    fleet.run(725, worker)
    assert fleet.ticks == [120, 240, *caught_up, 720]


def test_a_queue_that_refuses_messages_holds_up_no_other(fleet):
    app = fleet.site.app()
    app.schedule("broken", "urn:report", every=2, queue="missing")
    worker, send = fleet.start(app, every=2), app.transport.send

    def refuse(messages):
        if messages[0].queue == "missing":
            raise TransportError("no such queue")
        return send(messages)

    with before_send(worker, refuse):
        fleet.run(7, worker)
    assert fleet.ticks == [2, 4, 6]


@pytest.mark.parametrize("is_applied", [False, True])
@pytest.mark.parametrize("failing_write", [1, 2], ids=["the claim", "the confirmation"])
def test_a_store_that_fails_around_a_send_neither_loses_nor_doubles_the_tick(
    fleet, failing_write, is_applied
):
    worker = fleet.start(every=60, missed="skip")
    state, writes = worker.app.features.optional_state(), []
    commit = state.commit

    def fail(groups, **options):
        writes.append(groups)
        outcomes = (len(writes) != failing_write or is_applied) and commit(groups, **options)
        if len(writes) == failing_write:
            raise TransportError("away")
        return outcomes

    fleet.now, state.commit = 60, fail
    with pytest.raises(TransportError):
        worker.turn()
    fleet.now = 80
    fleet.run(125, worker)
    assert fleet.ticks == [60, 120]


def test_a_store_that_loses_its_records_loses_no_tick(fleet):
    worker = fleet.start(every=60)
    fleet.run(119, worker)
    name = f"report\n{fleet.site.queue}"
    keys = [Key(each, name, records.PARTITION) for each in ("schedule", "schedule_definition")]
    state = worker.app.features.optional_state()
    assert all(state.get(keys))
    state.commit([[Delete(key)] for key in keys])
    fleet.now = 121
    fleet.run(125, worker)
    assert fleet.ticks == [60, 120]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [600]),
        ({"missed": "skip"}, []),
        ({"missed": "all"}, list(range(60, 601, 60))),
        ({"missed": "all", "max_missed": 3}, [480, 540, 600]),
    ],
)
def test_after_downtime(fleet_on_each_store, options, expected):
    fleet = fleet_on_each_store
    fleet.start(every=60, **options)
    fleet.now = 655
    fleet.run(661, fleet.start(every=60, **options), fleet.start(every=60, **options))
    assert fleet.ticks == [*expected, 660]


def test_a_month_of_missed_seconds_is_bounded(fleet):
    fleet.start(cron="* * * * * *", missed="all")
    fleet.now = 30 * DAY
    fleet.start(cron="* * * * * *", missed="all")
    assert fleet.ticks == list(range(30 * DAY - 101, 30 * DAY + 1))


def test_a_schedule_that_returns_after_months_is_new(fleet):
    fleet.start(every=3600, missed="all")
    fleet.now = 90 * DAY + 3590
    fleet.run(fleet.now + 20, fleet.start(every=3600, missed="all"))
    assert fleet.ticks == [90 * DAY + 3600]


def test_the_newer_definition_is_in_force_until_its_workers_are_gone(fleet_on_each_store):
    fleet = fleet_on_each_store
    old = fleet.start(data={"v": 1}, every=4)
    fleet.run(9, old)
    new = fleet.start(data={"v": 2}, every=6)
    fleet.run(25, old, new)
    fleet.run(41, old)  # a rollback
    versions = [each["data"]["v"] for each in fleet.envelopes]
    assert list(zip(fleet.ticks, versions, strict=True)) == [
        *[(4, 1), (8, 1)],
        *[(12, 2), (18, 2), (24, 2)],
        *[(32, 1), (36, 1), (40, 1)],
    ]


def test_workers_that_start_by_turns_with_two_definitions_double_no_tick(fleet):
    workers = []
    for number in range(6):
        workers.append(fleet.start(data={"v": number % 2}, every=1))
        fleet.run(3 * number + 3, *workers)
    assert fleet.ticks == list(range(1, 19))


def test_a_tick_that_falls_between_two_versions_is_published(fleet):
    fleet.run(50, fleet.start(data={"v": 1}, every=60))
    fleet.now = 70
    fleet.start(data={"v": 2}, every=60)
    assert (fleet.ticks, fleet.envelopes[0]["data"]) == ([60], {"v": 2})


def test_new_times_do_not_apply_to_the_past(fleet):
    fleet.run(100, fleet.start(every=3600, missed="all"))
    fleet.run(125, fleet.start(every=30, missed="all"))
    assert fleet.ticks == [120]


def test_a_removed_schedule_runs_until_its_last_worker_ends(fleet):
    old, new = fleet.start(every=5), fleet.start(name="other", every=3600)
    fleet.run(11, old, new)
    fleet.run(40, new)
    assert fleet.ticks == [5, 10]


def test_apps_on_different_queues_may_use_one_name(fleet_on_each_store):
    fleet = fleet_on_each_store
    queues = [f"{fleet.site.queue}-{name}" for name in "ab"]
    fleet.run(5, *[fleet.start(fleet.site.app(queue=queue), every=2) for queue in queues])
    assert [each.queue for each in fleet.messages] == queues * 2
    assert len({each.summary.id for each in fleet.messages}) == 4


def test_a_thousand_schedules_share_a_few_round_trips(fleet_on_each_store):
    fleet, app = fleet_on_each_store, fleet_on_each_store.site.app()
    for number in range(1000):
        app.schedule(f"report-{number}", "urn:report", {"n": number}, cron="* * * * *")
    worker, state = fleet.start_app(app), app.features.optional_state()
    fleet.now = 60
    with mock.patch.multiple(
        state, get=mock.Mock(wraps=state.get), commit=mock.Mock(wraps=state.commit)
    ):
        fleet.run(60, worker)
        assert state.get.call_count + state.commit.call_count <= 6
    assert sorted(each["data"]["n"] for each in fleet.envelopes) == list(range(1000))


def test_encrypted_fields_stay_encrypted_and_do_not_make_definitions_differ(fleet):
    schema = {"properties": {"email": {"type": "string", "x-gdpr-sensitive": True}}}
    fields, seen = EncryptedFields({"urn:report": schema}, AesGcmCipher(os.urandom(32))), []

    def start():
        app = fleet.site.app(schemas=fields)
        app.handler("urn:report")(seen.append)
        return fleet.start(app, data=fields.encrypted("urn:report", {"email": "ann@x"}), every=2)

    first, last = start(), start()
    die(fleet, last, 2, killed_after_send(last))
    fleet.run(7, first)
    assert fleet.ticks == [2, 4, 6, 2]
    assert fleet.messages[0].body == fleet.messages[3].body
    stored = first.app.features.optional_state().scan_all(records.DEFINITIONS_IN, "schedules")
    assert [b"ann@x" in record.value for _, record in stored] == [False]
    drain(first.app)
    assert seen == [{"email": "ann@x"}] * 4


class TestWithoutOverlap:
    def start(self, fleet, handler=lambda data: object()):
        app = fleet.site.app(max_attempts=2)
        app.handler("urn:report")(handler)
        return fleet.start(app, every=10, overlap=False)

    def test_ticks_are_skipped_while_a_run_waits_or_runs(self, fleet_on_each_store):
        fleet = fleet_on_each_store
        worker = self.start(fleet, lambda data: fleet.run(41, worker))
        fleet.run(25, worker)
        drain(worker.app, max_messages=1)
        fleet.run(51, worker)
        assert fleet.ticks == [10, 50]

    def test_a_worker_without_the_schedule_reports_the_end_of_a_run(self, fleet, caplog):
        worker, other = fleet.start(every=10, overlap=False), fleet.site.app()
        other.handler("urn:report")(lambda data: object())
        fleet.run(15, worker)
        drain(other)
        fleet.run(25, worker)
        assert (fleet.ticks, caplog.text) == ([10, 20], "")

    def test_a_retry_is_unfinished_and_a_dead_letter_is_finished(self, fleet):
        def fail(data):
            raise ValueError

        worker = self.start(fleet, fail)
        for until in (15, 25):
            fleet.run(until, worker)
            drain(worker.app, max_messages=1, raise_errors=False)
        fleet.run(35, worker)
        assert (fleet.ticks, worker.app.stats().dead) == ([10, 30], 1)

    def test_a_purged_run_is_given_up_after_a_minute(self, fleet):
        worker = self.start(fleet)
        fleet.run(15, worker)
        assert purge(worker.app, fleet.site.queue) == 1
        fleet.run(75, worker)
        assert fleet.ticks == [10, 70]

    def test_a_run_that_may_be_in_a_backlog_is_given_up_after_an_hour(self, fleet):
        worker = self.start(fleet)
        fleet.run(100, worker)
        fleet.now = 3595
        fleet.run(3615, worker)
        assert fleet.ticks == [10, 3610]

    def test_a_run_whose_worker_died_and_whose_message_is_gone_is_given_up(self, fleet):
        worker = self.start(fleet)
        fleet.run(15, worker)
        purge(worker.app, fleet.site.queue)
        state, key = worker.app.features.optional_state(), job_key(fleet.messages[0].summary.id)
        for silent_for, until in ((30, 25), (61, 35)):
            alive_until = state.now() - silent_for
            job = JobRecord("running", 0, "urn:report", fleet.site.queue, alive_until=alive_until)
            state.commit([[Put(key, RECORDS.encode(job), 60)]])
            fleet.run(until, worker)
        assert fleet.ticks == [10, 30]
