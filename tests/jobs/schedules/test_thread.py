import asyncio
import time
from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import pytest

from babelqueue import current_job
from babelqueue.exceptions import ConfigurationError, TransportError
from babelqueue.jobs.schedules.scheduler import Scheduler
from tests.support import wait_until


def reporting(site, seen, **options):
    app = site.app()
    app.handler("urn:report")(lambda data: seen.append(current_job().scheduled_at.timestamp()))
    app.schedule("report", "urn:report", **options)
    return app


def test_running_workers_publish_each_tick_once(site):
    seen, started_at = [], time.time()
    stops = [site.work(reporting(site, seen, every=0.1, missed="all")) for _ in range(3)]

    def has_no_gap():
        """A slow worker's tick can run after later ones."""
        steps = [round(later - each, 2) for each, later in pairwise(sorted(set(seen)))]
        return len(steps) >= 5 and steps[:3] == [0.1] * 3

    wait_until(has_no_gap)
    for stop in stops:
        stop()
    assert min(seen) > started_at
    assert len(set(seen)) == len(seen)


def test_it_goes_on_after_a_store_outage(local, caplog):
    app = reporting(local, seen := [], every=0.1)
    with mock.patch.object(app.features.optional_state(), "get", side_effect=TransportError("x")):
        local.work(app)
        wait_until(lambda: "schedules must wait for the store" in caplog.text)
    wait_until(lambda: seen)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_burst_run_handles_what_was_missed_and_ends(local, is_async, monkeypatch):
    app = reporting(local, seen := [], every=0.1, missed="all", max_missed=1)
    app.features.scheduler(lambda: time.time() - 3600).turn()
    turn = Scheduler.turn
    monkeypatch.setattr(Scheduler, "turn", lambda scheduler: time.sleep(0.2) or turn(scheduler))
    options = {"burst": True, "timeout": 0.01}
    count = asyncio.run(app.serve(**options)) if is_async else app.run(**options)
    assert 1 <= count == len(seen) <= 33


def test_an_app_with_only_schedules_publishes_them_and_takes_no_message(local):
    app = local.app()
    app.schedule("report", "urn:report", every=0.1)
    assert app.run(burst=True) == 0
    stop = local.work(app)
    wait_until(lambda: app.stats().ready >= 3)
    assert app.health().ready
    stop()
    assert (app.stats().in_flight, app.stats().delayed, app.stats().dead) == (0, 0, 0)
    assert not app.health().ready


def test_a_schedule_may_be_declared_in_the_lifespan_but_not_later(local):
    @contextmanager
    def lifespan(app):
        app.schedule("report", "urn:report", every=0.1)
        yield

    app, seen = local.app(lifespan=lifespan), []
    app.handler("urn:report")(seen.append)
    local.work(app)
    wait_until(lambda: seen)
    with pytest.raises(ConfigurationError, match="the worker has started"):
        app.schedule("late", "urn:report", every=1)
