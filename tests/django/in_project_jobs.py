"""Job objects, middleware and tracking in a project. Django's own runner runs these."""

from contextlib import suppress

from django.db import connection, connections, transaction
from django.test import TransactionTestCase, override_settings

from babelqueue import Router, current_job
from babelqueue.django import get_app
from babelqueue.testing import drain


def in_memory(**options):
    return override_settings(BABELQUEUE={"broker_url": "memory://", **options})


def open_pools():
    yield "pools"


class Jobs(TransactionTestCase):
    databases = "__all__"

    def setUp(self):
        self.enterContext(in_memory())

    def test_an_override_inherits_jobs_routers_middleware_and_hooks(self):
        outer, router, seen = get_app(), Router(), []
        own = outer.job("urn:own", track=True)(lambda data: 1)
        routed = router.job("urn:routed", track=True)(lambda data: 2)
        outer.include(router)

        @outer.on("publishing")
        def stamp(message):
            message.headers["stamps"] = message.headers.get("stamps", "") + "x"

        @outer.middleware
        def note(job):
            seen.append(job.headers["stamps"])
            yield

        with in_memory(), in_memory():
            get_app().on("publishing")(stamp)
            late = router.job("urn:late", track=True)(lambda data: 3)
            handles = [job.enqueue({}) for job in (own, routed, late)]
            assert (outer.stats().ready, drain(get_app())) == (0, 3)
            assert [handle.result(0) for handle in handles] == [1, 2, 3]
        assert seen == ["x"] * 3
        routed.enqueue({})
        assert outer.stats().ready == 1

    def test_lifespan_may_be_a_dotted_path(self):
        with in_memory(lifespan=f"{__name__}.open_pools"):
            job = get_app().job("urn:a", track=True)(lambda data: current_job().resources)
            handle = job.enqueue({})
            drain(get_app())
            assert handle.result(0) == "pools"

    def test_a_plain_handler_under_async_middleware_leaves_no_connection_open(self):
        app, used = get_app(), []

        @app.middleware
        async def around(job):
            yield

        def query(data):
            connection.cursor().execute("SELECT 1")
            used.append(connections["default"])
            return 1 / data["n"]

        app.register("urn:a", query, max_attempts=1)
        app.register("urn:timed", query, timeout=60)
        app.publish_many("urn:a", [{"n": 0}, {"n": 1}])
        app.publish("urn:timed", {"n": 1})
        for _ in range(3):
            drain(app, raise_errors=False, max_messages=1)
            assert used[-1] is not connections["default"] and used[-1].connection is None
        assert len(used) == 3

    def test_a_tracked_job_is_recorded_at_the_commit_and_not_after_a_rollback(self):
        job = get_app().job("urn:a", track=True)(lambda data: None)
        with transaction.atomic():
            kept = job.enqueue({})
            with suppress(KeyError), transaction.atomic():
                undone = job.enqueue({})
                raise KeyError
            assert kept.status().state == "unknown"
        assert (kept.status().state, undone.status().state) == ("queued", "unknown")

    def test_only_a_committed_message_supersedes_another(self):
        ran = []
        job = get_app().job("urn:a")(lambda data: ran.append(data["n"]))
        job.enqueue({"n": 1}, debounce_key="rolled back")
        job.enqueue({"n": 2}, debounce_key="committed")
        with suppress(KeyError), transaction.atomic():
            job.enqueue({"n": 3}, debounce_key="rolled back")
            raise KeyError
        with transaction.atomic():
            job.enqueue({"n": 4}, debounce_key="committed")
        drain(get_app())
        assert ran == [1, 4]
