"""Tests that Django's own runner runs, inside the project that `conftest` makes."""

import asyncio
import inspect
from contextlib import nullcontext, suppress
from unittest import mock

from asgiref.sync import async_to_sync, sync_to_async
from django.db import connection, connections, transaction
from django.test import TestCase, TransactionTestCase, override_settings

from babelqueue import BabelQueue, EnvelopeCodec
from babelqueue.django import get_app, publish, reset
from babelqueue.exceptions import ConfigurationError, InvalidPayloadError
from babelqueue.testing import adrain, drain, record


class PublishingOnCommit(TransactionTestCase):
    databases = "__all__"

    def setUp(self):
        self.enterContext(override_settings(BABELQUEUE={"broker_url": "memory://"}))
        self.sent = self.enterContext(record(get_app()))

    def test_outside_a_transaction_it_is_sent_at_once(self):
        assert publish("urn:a", {}) == self.sent[0].id

    def test_it_is_encoded_at_once_and_sent_on_commit(self):
        data = {"n": 1}
        with transaction.atomic():
            ids = [publish("urn:a", data), *get_app().publish_many("urn:b", [data, data])]
            data["n"] = 2
            assert get_app().stats().ready == 0
        assert [(each.id, each.data) for each in self.sent] == [(id, {"n": 1}) for id in ids]
        assert get_app().stats().ready == 3

    def test_a_bad_payload_raises_before_the_commit(self):
        with transaction.atomic(), self.assertRaises(InvalidPayloadError):
            publish("urn:a", {"n": float("nan")})

    def test_a_rollback_sends_nothing(self):
        with suppress(KeyError), transaction.atomic():
            publish("urn:a", {})
            raise KeyError
        assert get_app().stats().ready == 0

    def test_a_savepoint_that_rolls_back_takes_only_its_own(self):
        with transaction.atomic():
            publish("urn:kept", {})
            with suppress(KeyError), transaction.atomic():
                publish("urn:undone", {})
                raise KeyError
        assert [message.urn for message in self.sent] == ["urn:kept"]

    def test_a_block_that_rolls_back_inside_app_transaction_takes_its_own(self):
        for around in (nullcontext(), transaction.atomic()):
            self.sent.clear()
            with around, get_app().transaction():
                publish("urn:before", {})
                with suppress(KeyError), transaction.atomic(), get_app().transaction():
                    publish("urn:undone", {}, dedupe_key=repr(around))
                    raise KeyError
                with suppress(KeyError), transaction.atomic():
                    with get_app().transaction():
                        publish("urn:undone", {}, dedupe_key=repr(around))
                    raise KeyError
                with transaction.atomic():
                    kept = publish("urn:kept", {}, dedupe_key=repr(around))
            assert [message.urn for message in self.sent] == ["urn:before", "urn:kept"]
            assert self.sent[1].id == kept

    def test_so_does_a_block_in_a_manual_transaction(self):
        transaction.set_autocommit(False)
        try:
            with get_app().transaction():
                with transaction.atomic():
                    publish("urn:kept", {})
                    with suppress(KeyError), transaction.atomic():
                        publish("urn:undone", {})
                        raise KeyError
                with suppress(KeyError), transaction.atomic():
                    with transaction.atomic():
                        publish("urn:undone", {})
                    raise KeyError
                transaction.commit()
                transaction.rollback()  # It undoes nothing, but Django drops every callback.
        finally:
            transaction.set_autocommit(True)
        assert [message.urn for message in self.sent] == ["urn:kept"]

    def test_an_ack_cannot_commit_ahead_of_the_block_around_it(self):
        app = get_app()
        publish("urn:first", {})
        with app.receive():
            refusal = self.assertRaisesRegex(ConfigurationError, "inside atomic")
            with refusal, transaction.atomic(), app.transaction(ack=True):
                publish("urn:undone", {})
            with app.transaction(ack=True):
                with suppress(KeyError), transaction.atomic():
                    publish("urn:undone", {})
                    raise KeyError
                with transaction.atomic():
                    publish("urn:next", {})
        assert [message.urn for message in self.sent] == ["urn:first", "urn:next"]

    def test_a_named_connection_is_the_only_transaction_that_counts(self):
        with suppress(KeyError), transaction.atomic("other"):
            publish("urn:at-once", {}, connection=connection)
            with transaction.atomic():
                publish("urn:on-commit", {}, connection=connection)
                async_to_sync(get_app().apublish)("urn:async", {}, connection=connection)
                publish("urn:undone", {}, connection=connections["other"])
                assert len(self.sent) == 1
            raise KeyError
        assert [each.urn for each in self.sent] == ["urn:at-once", "urn:on-commit", "urn:async"]

    def test_a_transactions_publishes_go_in_batches_and_in_order(self):
        transport = get_app().transport
        with mock.patch.object(transport, "send", wraps=transport.send) as send:
            with transaction.atomic():
                ids = [publish("urn:a", {}) for _ in range(1_200)]
            assert [len(call.args[0]) for call in send.call_args_list] == [1_000, 200]
        assert [message.id for message in self.sent] == ids

    def test_batches_respect_savepoints_and_other_callbacks(self):
        sent_by_then = []
        with transaction.atomic():
            with transaction.atomic():
                publish("urn:1", {})
            with suppress(KeyError), transaction.atomic():
                publish("urn:undone", {})
                publish("urn:undone", {})
                raise KeyError
            publish("urn:2", {})
            transaction.on_commit(lambda: sent_by_then.append(len(self.sent)))
            publish("urn:3", {})
        assert [message.urn for message in self.sent] == ["urn:1", "urn:2", "urn:3"]
        assert sent_by_then == [2]

    def test_a_repeated_id_costs_no_other_message(self):
        with self.assertLogs("babelqueue.django", "ERROR"), transaction.atomic():
            for urn, id in (("urn:1", None), ("urn:2", "a"), ("urn:repeat", "a"), ("urn:3", None)):
                with transaction.atomic():
                    publish(urn, {}, id=id)
        assert [message.urn for message in self.sent] == ["urn:1", "urn:2", "urn:3"]

    def test_async_code_that_a_transaction_calls_shares_its_fate(self):
        async def payloads():
            yield {}

        async def announce():
            await get_app().apublish("urn:a", {})
            await get_app().apublish_many("urn:a", payloads())

        for rolls_back, count in ((True, 0), (False, 2)):
            with transaction.atomic():
                async_to_sync(announce)()
                transaction.set_rollback(rolls_back)
            assert len(self.sent) == count
        async_to_sync(announce)()
        assert len(self.sent) == 4

    def test_a_plain_view_under_asgi_may_run_its_own_loop(self):
        def view():
            asyncio.run(asyncio.wait_for(get_app().apublish("urn:a", {}), 10))

        async def server():
            await sync_to_async(view)()

        asyncio.run(server())
        async_to_sync(server)()
        assert len(self.sent) == 2

    def test_every_open_database_must_commit(self):
        for undone in ("default", "other", None):
            with transaction.atomic(), transaction.atomic("other"):
                publish(f"urn:{undone}", {})
                if undone:
                    transaction.set_rollback(True, undone)
        assert [message.urn for message in self.sent] == ["urn:None"]


@override_settings(BABELQUEUE={"broker_url": "memory://"})
class Testing(TestCase):
    def test_a_drained_handler_sees_the_tests_transaction_and_leaves_it_open(self):
        connection.cursor().execute("CREATE TABLE uncommitted (n int)")
        with self.captureOnCommitCallbacks(execute=True):
            publish("urn:plain", {"sql": "SELECT count(*) FROM uncommitted"})
        assert drain(get_app()) == 1
        connection.cursor().execute("SELECT * FROM uncommitted")

    def test_the_tests_own_transaction_allows_an_ack(self):
        app = get_app()
        app.transport.publish("acks", EnvelopeCodec.encode(EnvelopeCodec.make("urn:a", {})))
        with app.receive("acks"), app.transaction(ack=True):
            publish("urn:next", {}, queue="acks")
        assert app.stats("acks").ready == 1

    async def test_so_does_an_async_handler(self):
        await sync_to_async(lambda: connection.cursor().execute("CREATE TABLE made (n int)"))()
        envelope = EnvelopeCodec.make("urn:async", {"sql": "SELECT count(*) FROM made"})
        get_app().transport.publish("default", EnvelopeCodec.encode(envelope))
        assert await adrain(get_app()) == 1

    def test_an_override_has_its_own_app(self):
        outer = get_app()
        with override_settings(BABELQUEUE={"broker_url": "memory://", "queue": "inner"}):
            assert get_app().queue == "inner"
        assert get_app() is outer

    def test_every_option_of_the_app_is_a_setting(self):
        parameters = inspect.signature(BabelQueue).parameters
        options = {name: parameter.default for name, parameter in parameters.items()}
        with override_settings(BABELQUEUE=options | {"broker_url": "memory://"}):
            assert get_app().queue == "default"

    def test_reset_forgets_the_app(self):
        before = get_app()
        reset()
        assert get_app() is not before
