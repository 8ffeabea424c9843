"""Publishes that are saved in a transaction. Django's own runner runs these in the project."""

import asyncio
import os
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from unittest import mock

from asgiref.sync import async_to_sync, sync_to_async
from django.core.management import call_command
from django.db import connections, transaction
from django.http import HttpResponse
from django.test import TestCase, TransactionTestCase, override_settings
from django.urls import path

from babelqueue import BabelQueue
from babelqueue.django import get_app, publish
from babelqueue.django.models import PendingMessage
from babelqueue.django.pending import PendingStore
from babelqueue.exceptions import BabelQueueError, InvalidPayloadError, PublishError
from babelqueue.gdpr import AesGcmCipher, EncryptedFields
from babelqueue.outbox import OutboxRelay
from babelqueue.testing import record


def view(request):
    publish("urn:view", {})
    return HttpResponse(str(1 / int(request.GET["n"])))


async def async_view(request):
    await get_app().apublish("urn:async", {})
    await sync_to_async(transaction.atomic(publish))("urn:atomic", {})
    return HttpResponse()


for alias in connections:
    async_view = transaction.non_atomic_requests(alias)(async_view)
urlpatterns = [path("", view), path("async", async_view)]


class OnlyDefault:
    def allow_migrate(self, db, app_label, **hints):
        return db == "default"


def rows(using="default"):
    return PendingMessage.objects.using(using)


@override_settings(ROOT_URLCONF=__name__)
class Saving(TransactionTestCase):
    databases = "__all__"

    def setUp(self):
        self.use()

    def use(self, **options):
        self.enterContext(override_settings(BABELQUEUE={"broker_url": "memory://"} | options))
        self.app = get_app()
        self.sent = self.enterContext(record(self.app))

    def urns(self):
        return [message.urn for message in self.sent]

    def relay(self, using="default"):
        return OutboxRelay(self.app, PendingStore(using), backoff_step=0).drain().published

    @contextmanager
    def outage(self):
        down = mock.patch.object(self.app.transport, "send", side_effect=PublishError("down"))
        with down as send, self.assertLogs("babelqueue", "WARNING"):
            yield send

    def test_the_migration_matches_the_model(self):
        call_command("makemigrations", "--check", "--dry-run")
        call_command("check", "--fail-level", "WARNING")

    def test_a_row_lives_from_the_publish_to_the_send(self):
        for using in connections:
            with transaction.atomic(using):
                publish("urn:a", {})
                with suppress(KeyError), transaction.atomic(using):
                    publish("urn:undone", {})
                    raise KeyError
                assert rows(using).count() == 1
            assert not rows(using).exists()
        assert self.urns() == ["urn:a", "urn:a"]

    def test_a_manual_transaction_that_is_named_holds_the_row(self):
        for using in connections:
            transaction.set_autocommit(False, using)
            try:
                for end in (transaction.rollback, transaction.commit):
                    publish("urn:a", {}, queue=using, connection=connections[using])
                    end(using)
            finally:
                transaction.set_autocommit(True, using)
            assert self.app.stats(using).ready == 0
            rows(using).update(due_at=0)
            assert (self.relay(using), self.app.stats(using).ready) == (1, 1)

    def test_an_app_that_is_not_the_projects_saves_outbox_rows(self):
        for using in connections:
            with BabelQueue("memory://") as app, connections[using].cursor() as cursor:
                with transaction.atomic(using):
                    app.publish("urn:a", {"text": "100%"}, connection=connections[using])
                    async_to_sync(app.apublish)("urn:a", {}, connection=connections[using])
                    with suppress(KeyError), transaction.atomic(using):
                        app.publish("urn:undone", {}, connection=connections[using])
                        raise KeyError
                cursor.execute("SELECT count(*) FROM babelqueue_outbox")
                assert cursor.fetchone() == (2,)
                cursor.execute("DROP TABLE babelqueue_outbox")

    def test_an_outage_costs_one_try_and_no_message_or_callback(self):
        for using in connections:
            called, self.sent[:] = [], []
            with self.outage() as send, transaction.atomic(using):
                ids = self.app.publish_many("urn:a", [{}] * 1_500)
                transaction.on_commit(lambda called=called: called.append(1), using)
            assert (called, send.call_count) == ([1], 1)
            assert self.relay(using) == 1_500
            assert [message.id for message in self.sent] == ids

    def test_only_the_unconfirmed_part_of_a_batch_is_kept(self):
        with self.outage() as send, transaction.atomic():
            send.side_effect = PublishError("no room", [1])
            ids = self.app.publish_many("urn:a", [{}] * 3)
        assert self.relay() == 1
        assert [message.id for message in self.sent] == [ids[0], ids[2], ids[1]]

    def test_a_full_queue_costs_no_message(self):
        self.use(max_pending=1)
        with self.assertLogs("babelqueue.django"), transaction.atomic():
            for urn, queue in (("urn:1", "a"), ("urn:2", "a"), ("urn:3", "b")):
                publish(urn, {}, queue=queue, timeout=0)
        with self.assertLogs("babelqueue.outbox"):
            assert (self.urns(), self.relay()) == (["urn:1", "urn:3"], 0)
        self.app.transport.ack(self.app.transport.pop("a"))
        assert (self.relay(), self.urns()[-1]) == (1, "urn:2")

    def test_a_row_carries_all_that_a_publish_does(self):
        self.use(queue="orders", subscribers={"orders": ["mail", "bill"]})
        with self.outage(), transaction.atomic():
            publish("urn:a", {"n": "é"}, delay=60, key=b"\xff", headers={"h": "v"}, trace_id="t")
            for _ in range(2):
                publish("urn:b", {}, queue="b", priority=9, ttl=60, id="own", dedupe_key="k")
        with mock.patch.object(self.app.transport, "send", wraps=self.app.transport.send) as send:
            with self.assertLogs("babelqueue.outbox", "ERROR"):
                assert self.relay() == 4
            placement = send.call_args.args[0][0].options
        mail, bill, placed = self.sent
        assert (mail.queue, bill.queue, placed.id) == ("orders.mail", "orders.bill", "own")
        assert (mail.data, mail.key, mail.trace_id) == ({"n": "é"}, b"\xff", "t")
        assert (mail.headers, placement.priority, placement.dedupe_key) == ({"h": "v"}, 9, "k")
        assert 0 < mail.delay < 60
        assert 0 < placement.ttl < 60

    def test_a_message_that_expired_in_the_table_does_not_run(self):
        with self.outage(), transaction.atomic():
            publish("urn:a", {}, ttl=1e-4)
        assert (self.relay(), self.app.transport.pop("default", 0)) == (1, None)

    def test_encrypted_fields_stay_encrypted(self):
        schema = {"properties": {"card": {"type": "string", "x-gdpr-sensitive": True}}}
        fields = EncryptedFields({"urn:a": schema}, AesGcmCipher(os.urandom(32)))
        self.use(schemas=fields)
        with self.outage(), transaction.atomic():
            publish("urn:a", data := fields.encrypted("urn:a", {"card": "4111 1111"}))
        assert "4111 1111" not in str(list(rows().values()))
        assert (self.relay(), self.sent[0].data) == (1, data)

    def test_messages_with_one_key_keep_their_order_through_an_outage(self):
        with self.outage(), transaction.atomic():
            publish("urn:1", {}, key="k")
        with transaction.atomic():
            publish("urn:2", {}, key="k")
            publish("urn:other", {}, key="other")
        rows().filter(body__contains="urn:1").update(due_at=time.time() + 60)
        assert self.relay() == 0
        rows().update(due_at=0)
        assert (self.relay(), self.urns()) == (2, ["urn:other", "urn:1", "urn:2"])

    def test_two_relays_that_lease_at_once_do_not_split_a_keys_rows(self):
        def lease_the_first_row(execute, sql, *details):
            if sql.startswith("UPDATE") and not rivals:
                rivals.append("rival")
                first.update(holder="rival", due_at=time.time() + 60)
            return execute(sql, *details)

        for using in connections:
            with self.outage(), transaction.atomic(using):
                self.app.publish_many("urn:keyed", [{}] * 2, key="k")
                publish("urn:other", {})
            rivals, first = [], rows(using).filter(id=rows(using).earliest("id").id)
            with connections[using].execute_wrapper(lease_the_first_row):
                assert (self.relay(using), self.urns()[-1]) == (1, "urn:other")
            first.delete()
            assert (self.relay(using), self.urns()[-1]) == (1, "urn:keyed")

    def test_a_callback_that_raises_first_costs_no_message(self):
        with self.assertRaises(ZeroDivisionError), transaction.atomic():
            transaction.on_commit(lambda: 1 / 0)
            publish("urn:a", {})
        assert self.relay() == 0
        rows().update(due_at=0)
        assert self.relay() == 1

    def test_a_relay_that_beats_a_long_transactions_commit_causes_no_duplicate(self):
        with mock.patch("babelqueue.django.pending.LEASE", 0.05), transaction.atomic():
            transaction.on_commit(self.relay)
            publish("urn:a", {})
            time.sleep(0.05)
        assert self.urns() == ["urn:a"]

    def test_a_slow_send_keeps_its_rows_from_the_relay(self):
        renewed, renew = threading.Event(), PendingStore.renew
        taken = []

        def renew_then_compete(store, holder, ids):
            renew(store, holder, ids)
            if time.time() > lapse:
                taken.extend(PendingStore().reserve("relay", 9))
                renewed.set()

        with (
            mock.patch("babelqueue.django.pending.LEASE", 1.0),
            mock.patch.object(PendingStore, "renew", renew_then_compete),
            mock.patch.object(self.app.transport, "send", lambda _: renewed.wait(30) and None),
            transaction.atomic(),
        ):
            publish("urn:a", {})
            lapse = rows().get().due_at
        assert (renewed.is_set(), taken, rows().count()) == (True, [], 0)

    def test_a_running_worker_relays_and_repeats_no_commits_send(self):
        handled, all_handled = [], threading.Event()

        @self.app.handler("urn:counted")
        def count(data):
            handled.append(data["n"])
            if data["n"] == 100:
                all_handled.set()

        worker = threading.Thread(target=self.app.run)
        with mock.patch("babelqueue.django.relaying.POLL_INTERVAL", 0.001):
            worker.start()
            for n in range(100):
                with transaction.atomic():
                    publish("urn:counted", {"n": n})
            with self.outage(), transaction.atomic():
                publish("urn:counted", {"n": 100})
            all_handled.wait(30)
            self.app.stop()
            worker.join()
        assert handled == list(range(101))

    def test_with_two_databases_a_row_exists_only_if_both_commit(self):
        for outer, inner in (("default", "other"), ("other", "default")):
            for undone in (outer, inner):
                with transaction.atomic(outer), transaction.atomic(inner):
                    publish("urn:undone", {})
                    transaction.set_rollback(True, undone)
            with self.outage(), transaction.atomic(outer), transaction.atomic(inner):
                with suppress(KeyError), transaction.atomic(outer):
                    publish("urn:undone", {})
                    raise KeyError
                publish("urn:kept", {})
            assert (self.relay(inner), self.relay(outer)) == (0, 1)
        assert self.urns() == ["urn:kept"] * 2

    @override_settings(DATABASE_ROUTERS=[OnlyDefault()])
    def test_a_database_that_routers_keep_the_table_out_of_borrows_another(self):
        for rolls_back in (True, False):
            with nullcontext() if rolls_back else self.outage(), transaction.atomic("other"):
                publish("urn:a", {})
                transaction.set_rollback(rolls_back, "other")
        assert (rows("other").count(), self.relay()) == (0, 1)

    def test_atomic_requests_and_async_views(self):
        for connection in connections.all():
            self.enterContext(mock.patch.dict(connection.settings_dict, ATOMIC_REQUESTS=True))
        with self.assertRaises(ZeroDivisionError), self.assertLogs("django.request"):
            self.client.get("/?n=0")
        with self.outage():
            assert self.client.get("/?n=1").status_code == 200
        assert self.relay("other") == 1
        assert async_to_sync(self.async_client.get)("/async").status_code == 200
        assert self.urns() == ["urn:view", "urn:async", "urn:atomic"]

    def test_async_publishes_that_outlast_a_failed_block_are_not_sent(self):
        tasks = []

        async def payloads(ended):
            await ended.wait()
            yield {}

        async def announce(ended):
            calls = [self.app.apublish_many("urn:a", payloads(ended))]
            calls += [self.app.apublish("urn:a", {"n": n}) for n in (float("nan"), *range(50))]
            tasks.extend(map(asyncio.create_task, calls))
            await asyncio.gather(*tasks)

        async def server():
            ended = asyncio.Event()
            with self.assertRaises(InvalidPayloadError):
                await sync_to_async(transaction.atomic(async_to_sync(announce)))(ended)
            ended.set()
            await asyncio.wait(tasks)

        async_to_sync(server)()
        assert isinstance(tasks[0].exception(), BabelQueueError | RuntimeError)
        assert (self.sent, rows().count()) == ([], 0)


@override_settings(BABELQUEUE={"broker_url": "memory://"})
class TestingWithTwoDatabases(TestCase):
    databases = "__all__"

    def test_the_default_databases_callbacks_send(self):
        with self.captureOnCommitCallbacks(execute=True):
            publish("urn:a", {})
            assert get_app().stats().ready == 0
        assert (get_app().stats().ready, rows().count()) == (1, 0)
