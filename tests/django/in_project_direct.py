"""A broker in the project's own database. Django's own runner runs these in the project."""

from contextlib import suppress

from django.db import connection, transaction
from django.test import TransactionTestCase, override_settings

from babelqueue.django import get_app, publish
from babelqueue.django.models import PendingMessage
from babelqueue.exceptions import DuplicateIdError
from babelqueue.testing import record


class InTheBrokersDatabase(TransactionTestCase):
    databases = "__all__"

    def setUp(self):
        url = "postgresql://{USER}@{HOST}:{PORT}/{NAME}".format(**connection.settings_dict)
        self.enterContext(override_settings(BABELQUEUE={"broker_url": url, "queue": self.id()}))
        self.app = get_app()
        self.sent = self.enterContext(record(self.app))

    def test_it_needs_no_row_and_hooks_wait_for_the_commit(self):
        with transaction.atomic():
            ids = [publish("urn:a", {"text": "100%"}, id="own", dedupe_key="k")]
            assert publish("urn:a", {}, dedupe_key="k", connection=connection) == "own"
            with self.assertRaises(DuplicateIdError):
                publish("urn:a", {}, id="own")
            with suppress(KeyError), transaction.atomic():
                publish("urn:undone", {})
                raise KeyError
            with self.app.transaction():
                ids += self.app.publish_many("urn:a", [{}] * 2)
            assert (PendingMessage.objects.count(), self.app.stats().ready, self.sent) == (0, 0, [])
        assert [message.id for message in self.sent] == ids
        assert self.app.stats().ready == 3

    def test_a_tracked_job_commits_or_rolls_back_with_its_record(self):
        job = self.app.job("urn:a", track=True)(lambda data: None)
        with transaction.atomic():
            kept = job.enqueue({})
            with suppress(KeyError), transaction.atomic():
                undone = job.enqueue({})
                raise KeyError
            assert kept.status().state == "unknown"
        assert (kept.status().state, undone.status().state) == ("queued", "unknown")

    def test_a_read_only_transaction_still_publishes(self):
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("SET TRANSACTION READ ONLY")
            publish("urn:a", {})
        assert self.app.stats().ready == 1

    def test_another_database_still_saves_a_row(self):
        with transaction.atomic("other"):
            publish("urn:a", {})
            assert PendingMessage.objects.using("other").count() == 1
        assert self.app.stats().ready == 1
