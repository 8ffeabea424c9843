import json

import pytest

from babelqueue.core.middleware import Middleware
from babelqueue.jobs.schedules import records
from babelqueue.state.base import Delete, Key
from babelqueue.state.registry import store_for

START = 1_900_000_800
"""A full hour, in Unix seconds."""


class Fleet(Middleware):
    """Workers' schedulers on one real store, whose turns and clock the test controls."""

    def __init__(self, site):
        self.site, self.now, self.messages = site, 0.0, []

    def start(self, app=None, name="report", data=None, **options):
        app = app or self.site.app()
        app.schedule(name, "urn:report", data, **options)
        return self.start_app(app)

    def start_app(self, app):
        app.middlewares.add(self)
        scheduler = app.features.scheduler(lambda: START + self.now)
        scheduler.app = app
        scheduler.turn()
        return scheduler

    def run(self, until, *workers):
        """Each worker takes its turns up to this many seconds from the start."""
        end = round((START + until) * 1000)
        while (due := min(each.next_turn() for each in workers)) <= end:
            self.now = max(self.now, due / 1000 - START)
            for each in workers:
                if each.next_turn() <= due:
                    each.turn()
        self.now = until

    def confirmed(self, messages):
        self.messages += messages

    @property
    def envelopes(self):
        return [json.loads(each.body) for each in self.messages]

    @property
    def ticks(self):
        due = [each["meta"]["ext"]["babelqueue"]["scheduled_at"] for each in self.envelopes]
        return [each / 1000 - START for each in due]


@pytest.fixture
def site(site):
    """Its schedules are deleted afterwards, since other tests list those of the same server."""
    yield site
    site.close()
    with store_for(site.url) as state:
        for kind in (records.CURSORS_IN, records.DEFINITIONS_IN):
            names = [name for name, _ in state.scan_all(kind, records.PARTITION)]
            keys = [Key(kind, name, records.PARTITION) for name in names if site.queue in name]
            state.commit([[Delete(key)] for key in keys])


@pytest.fixture
def fleet(local):
    return Fleet(local)


@pytest.fixture
def fleet_on_each_store(site):
    return Fleet(site)
