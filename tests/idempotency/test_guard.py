import asyncio
import os
import threading

import pytest

from babelqueue import BabelQueue
from babelqueue.core.cleartext import digest
from babelqueue.core.context import Postpone
from babelqueue.exceptions import ConfigurationError, DecryptError
from babelqueue.gdpr import AesGcmCipher, EncryptedFields
from babelqueue.idempotency import InMemoryStore, SqliteStore, wrap
from babelqueue.schema.cleartext import guards
from babelqueue.testing import drain
from tests.support import wait_until

A = {"id": "a"}


class OwnStore:
    def __init__(self):
        ids = set()
        self.seen, self.remember, self.forget = ids.__contains__, ids.add, ids.discard


@pytest.fixture(params=["plain", "async"])
def guarded(request):
    """`wrap`, around either kind of handler. What it gives is called plainly."""
    if request.param == "plain":
        return wrap

    def wrap_async(store, handler, **options):
        async def on_loop(data):
            return handler(data)

        wrapped = wrap(store, on_loop, **options)
        return lambda *arguments: asyncio.run(wrapped(*arguments))

    return wrap_async


def assert_runs_until_it_succeeds(guarded, store):
    runs = []
    handler = guarded(store, lambda data: runs.append(data) or 1 / data["n"])
    with pytest.raises(ZeroDivisionError):
        handler({"n": 0}, A)
    assert [handler({"n": 1}, A), handler({"n": 2}, A)] == [None, None]
    store.forget("a")
    handler({"n": 3}, A)
    assert runs == [{"n": 0}, {"n": 1}, {"n": 3}]


def test_a_message_runs_until_it_succeeds(guarded, store):
    assert_runs_until_it_succeeds(guarded, store)


def test_a_store_with_only_three_methods_works(guarded):
    assert_runs_until_it_succeeds(guarded, OwnStore())


@pytest.mark.parametrize("meta", [None, {}, {"id": ""}, {"id": None}, {"id": 3}])
def test_a_message_without_an_id_always_runs(meta):
    runs = []
    handler = wrap(InMemoryStore(), runs.append)
    handler({}, meta)
    handler({}, meta)
    assert len(runs) == 2


def test_a_key_function_replaces_the_id():
    runs, store = [], InMemoryStore()
    handler = wrap(store, runs.append, key=lambda data: data["n"])
    for n in (0, 0, 1, None, None):
        handler({"n": n}, A)
    assert [data["n"] for data in runs] == [0, 1, None, None]
    assert store.seen("0")
    with pytest.raises(ConfigurationError, match="not list"):
        handler({"n": []}, A)


def test_a_kept_result_goes_to_duplicates_and_callers(guarded, store):
    handler = guarded(store, lambda data: data, keep_result=True)
    assert handler({"n": "1:é"}, A) == handler({"n": 2}, A) == store.result("a") == {"n": "1:é"}


def test_a_result_that_is_not_json_does_not_fail_the_message(caplog):
    store = InMemoryStore()
    wrap(store, lambda data: object(), keep_result=True)({}, A)
    assert store.result("a") is None
    assert "not JSON" in caplog.text


def test_a_cancelled_handler_frees_its_claim(store):
    async def cancelled(data):
        asyncio.current_task().cancel()
        await asyncio.sleep(30)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(wrap(store, cancelled)({}, A))
    assert store.claim("a", "next") is None


@pytest.mark.parametrize("key", [None, lambda data: "same"])
def test_each_copy_of_a_fan_out_runs(key):
    served = []
    with BabelQueue("memory://", subscribers={"default": ["billing", "email"]}) as app:
        handler = wrap(InMemoryStore(), lambda _, meta: served.append(meta["subscriber"]), key=key)
        app.register("urn:x", handler)
        app.publish("urn:x", {})
        app.consume(["default.billing", "default.email"], max_messages=2)
    assert sorted(served) == ["billing", "email"]


def test_a_message_is_postponed_while_the_store_is_down(tmp_path, caplog):
    handler = wrap(SqliteStore(f"sqlite:///{tmp_path}/missing/claims.db"), lambda _: pytest.fail())
    with pytest.raises(Postpone):
        handler({}, A)
    assert "folder must exist" in caplog.text


def test_a_store_that_fails_after_the_handler_does_not_fail_the_message(tmp_path, caplog):
    (folder := tmp_path / "claims").mkdir()
    with SqliteStore(f"sqlite:///{folder}/claims.db") as store:
        wrap(store, lambda data: folder.rename(tmp_path / "gone"))({}, A)
    assert "was not recorded" in caplog.text


def test_a_message_that_was_acknowledged_first_waits_for_the_claim():
    runs, store = [], InMemoryStore()
    with BabelQueue("memory://") as app:
        guarded = wrap(store, runs.append)
        app.register("urn:x", lambda data, meta: guarded(data, meta), delivery="at-most-once")
        key = app.publish("urn:x", {})
        store.claim(key, "rival")
        threading.Timer(0.3, store.release, (key, "rival")).start()
        app.consume(max_messages=1)
    assert runs == [{}]


@pytest.mark.parametrize(
    ("store", "options"), [(set(), {}), (InMemoryStore, {}), (OwnStore(), {"keep_result": True})]
)
def test_a_store_that_will_not_do_is_refused(store, options):
    with pytest.raises(ConfigurationError):
        wrap(store, lambda data: None, **options)


def assert_an_id_runs_once_in_each_queue(store):
    runs = []

    def deliver(*queues):
        for queue in queues:
            app.publish("urn:x", {"queue": queue}, id="order-7", queue=queue)
            assert drain(app, queue) == 1

    with BabelQueue("memory://") as app:
        app.register("urn:x", wrap(store, lambda data: runs.append(data["queue"])))
        deliver("a", "b", "a", "b")
        assert (runs, store.seen("order-7")) == (["a", "b"], True)
        store.forget("order-7")
        deliver("b", "b")
        assert runs == ["a", "b", "b"]


def test_one_id_in_two_queues_runs_in_both(store):
    assert_an_id_runs_once_in_each_queue(store)


def test_one_id_in_two_queues_runs_in_both_with_a_store_of_three_methods():
    assert_an_id_runs_once_in_each_queue(OwnStore())


def test_each_queue_has_its_own_result_until_the_id_is_forgotten(guarded, store):
    handler = guarded(store, lambda data: data["n"], keep_result=True)
    first, second = A | {"queue": "first"}, A | {"queue": "second"}
    assert [handler({"n": n}, meta) for n, meta in enumerate([first, second] * 2)] == [0, 1, 0, 1]
    assert (store.result("a"), store.result("a", queue="second")) == (0, 1)
    assert not store.seen("a", queue="third")
    store.forget("a")
    assert [handler({"n": 4}, first), handler({"n": 5}, second)] == [4, 5]


def test_an_id_in_a_second_queue_is_remembered_for_a_whole_ttl(make_store):
    brief = make_store(ttl=1)
    wrap(brief, lambda data: None)({}, A | {"queue": "first"})
    brief.remember("clock")
    brief._ttl = 600
    wrap(brief, lambda data: None)({}, A | {"queue": "second"})
    wait_until(lambda: not brief.seen("clock"))
    assert brief.seen("a", queue="second")


def test_a_record_that_names_no_queue_holds_for_every_queue(store):
    store.claim("a", "holder")
    store.finish("a", "holder", b'{"receipt":1}')
    handler = wrap(store, lambda data: pytest.fail(), keep_result=True)
    assert [handler({}, A | {"queue": queue}) for queue in "xy"] == [{"receipt": 1}] * 2
    own = OwnStore()
    own.remember("a")
    wrap(own, lambda data: pytest.fail())({}, A | {"queue": "x"})


def test_a_key_of_ones_own_holds_across_queues(store):
    runs = []
    handler = wrap(store, runs.append, key=lambda data: "charge:7")
    for queue in "xy":
        handler({}, A | {"queue": queue})
    assert len(runs) == 1


@pytest.mark.parametrize("key", [None, lambda data: "a"])
def test_an_app_that_encrypts_keeps_results_encrypted(store, key):
    schema = {"properties": {"card": {"type": "string", "x-gdpr-sensitive": True}}}
    fields, results = EncryptedFields({"urn:x": schema}, AesGcmCipher(os.urandom(32))), []
    once = wrap(store, lambda data: {"card": data["card"]}, key=key, keep_result=True)
    with BabelQueue("memory://", schemas=fields) as app:
        app.register("urn:x", lambda data, meta: results.append(once(data, meta)))
        for card in ("4111 1111", "a duplicate"):
            app.publish("urn:x", fields.encrypted("urn:x", {"card": card}), id="a")
            drain(app)
    assert [*results, store.result("a")] == [{"card": "4111 1111"}] * 3
    assert b"4111 1111" not in (store._get("a") or store._get(digest("a"))).result
    del guards[id(fields)]
    with pytest.raises(DecryptError, match="EncryptedFields"):
        store.result("a")
