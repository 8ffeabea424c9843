"""The tests that every state store passes. To run them on your own:

class TestMyStore(StateStoreContract):
    @pytest.fixture
    def store(self):
        with MyStore("my://localhost") as store:
            yield store
"""

import math
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pytest

from babelqueue.exceptions import ConfigurationError
from babelqueue.state.base import ABSENT, Add, Delete, Key, Outcome, Put, Record, StateStore, Write

TTL = 600.0
Keys = Callable[..., Key]


def _apply(store: StateStore, *writes: Write) -> Outcome:
    (outcome,) = store.commit([writes])
    return outcome


def _values(store: StateStore, *keys: Key) -> list[bytes | None]:
    return [record.value if record else None for record in store.get(keys)]


def _version(outcome: Outcome) -> bytes:
    assert outcome.records[0] is not None
    return outcome.records[0].version


def _wait_for_expiry(store: StateStore, key: Key) -> None:
    deadline = time.monotonic() + 30
    while store.get([key]) != [None]:
        assert time.monotonic() < deadline, "the record did not expire"
        time.sleep(0.005)


def _listed(store: StateStore, collection: str, partition: str, limit: int = 100) -> list[str]:
    names: list[str] = []
    cursor: str | None = ""
    while cursor is not None:
        page = store.scan(collection, partition, cursor, limit)
        assert len(page.records) <= limit
        names += page.records
        cursor = page.cursor
    return names


class StateStoreContract:
    """Subclass it with a `store` fixture. The tests may share a server."""

    @pytest.fixture
    def collection(self) -> str:
        return f"test_{uuid.uuid4().hex}"

    @pytest.fixture
    def key(self, collection: str) -> Keys:
        return lambda name, partition="": Key(collection, name, partition)

    def test_the_clock_is_unix_time_and_advances(self, store: StateStore) -> None:
        first = store.now()
        assert abs(first - time.time()) < 3600
        time.sleep(0.02)
        assert store.now() > first

    def test_empty_calls_do_nothing(self, store: StateStore) -> None:
        assert store.get([]) == []
        assert store.commit([]) == []
        assert store.commit([[]]) == [Outcome(True, [])]

    @pytest.mark.parametrize("durable", [True, False])
    @pytest.mark.parametrize("value", [b"", b"0", bytes(range(256)) * 4096], ids=len)
    def test_a_value_is_kept_until_it_is_deleted(
        self, store: StateStore, key: Keys, value: bytes, durable: bool
    ) -> None:
        (outcome,) = store.commit([[Put(key("a"), value, TTL)]], durable=durable)
        assert outcome == Outcome(True, store.get([key("a")]))
        store.close()
        assert _values(store, key("a"), key("b"), key("a")) == [value, None, value]
        for _ in range(2):
            assert _apply(store, Delete(key("a"))) == Outcome(True, [None])
        assert store.get([key("a")]) == [None]

    def test_different_keys_never_collide(self, store: StateStore, collection: str) -> None:
        texts = [
            "a",
            "A",
            "a:a",
            "}",
            "%7D",
            "{a}",
            f"a}}{collection}:a",
            "*",
            "é\0",
            "\udc80",
            "1",
        ]
        keys = [
            Key(collection + suffix, name, partition)
            for suffix in ("", "a")
            for name in texts
            for partition in ("", *texts)
        ]
        store.commit([[Put(key, b"%d" % n, TTL)] for n, key in enumerate(keys)])
        assert _values(store, *keys) == [b"%d" % n for n in range(len(keys))]
        assert all(len(_listed(store, collection, text)) == len(texts) for text in texts)

    def test_long_keys_are_kept_apart_and_in_order(
        self, store: StateStore, key: Keys, collection: str
    ) -> None:
        stem = "".join(uuid.uuid4().hex for _ in range(300))
        names = [stem + ending for ending in "abc"]
        store.commit([[Put(key(name, stem), name.encode(), TTL)] for name in reversed(names)])
        assert _values(store, key(names[1], stem)) == [names[1].encode()]
        assert _listed(store, collection, stem, limit=2) == names

    def test_a_condition_holds_only_for_the_current_version(
        self, store: StateStore, key: Keys
    ) -> None:
        first = _apply(store, Put(key("a"), b"1", TTL, ABSENT))
        second = _apply(store, Put(key("a"), b"2", TTL, _version(first)))
        assert first.applied
        assert second.applied
        for stale in (ABSENT, _version(first), _version(second)[:-1]):
            for write in (
                Put(key("a"), b"3", TTL, stale),
                Add(key("a"), 1, TTL, stale),
                Delete(key("a"), stale),
            ):
                assert _apply(store, write) == Outcome(False, second.records)
        assert _apply(store, Delete(key("a"), _version(second))).applied
        assert _apply(store, Put(key("a"), b"4", TTL, _version(second))) == Outcome(False, [None])

    def test_versions_never_repeat(self, store: StateStore, key: Keys) -> None:
        put, add = Put(key("a"), b"1", TTL), Add(key("a"), 0, TTL)
        outcomes = store.commit([[put], [put], [add], [Delete(key("a"))], [put]])
        del outcomes[3]
        outcomes.append(_apply(store, Put(key("a"), b"1", 0.001)))
        _wait_for_expiry(store, key("a"))
        outcomes.append(_apply(store, put))
        assert len({_version(outcome) for outcome in outcomes}) == 6

    def test_a_group_is_applied_whole_or_not_at_all(self, store: StateStore, key: Keys) -> None:
        count, old, member = key("batch"), key("old", "batch"), key("member", "batch")
        group: list[Write] = [Add(count, 1, TTL), Delete(old), Put(member, b"", TTL, ABSENT)]
        outcomes = store.commit([group, [Put(old, b"kept", TTL)], group, [Put(key("b"), b"", TTL)]])
        assert [outcome.applied for outcome in outcomes] == [True, True, False, True]
        assert _values(store, count, old, member) == [b"1", b"kept", b""]
        assert outcomes[2].records == store.get([count, old, member])

    def test_a_counter_starts_at_zero_and_is_exact(self, store: StateStore, key: Keys) -> None:
        outcomes = store.commit([[Add(key("n"), n, TTL)] for n in (2, -2, -1, 10**15)])
        totals = [record.value for each in outcomes for record in each.records if record]
        assert totals == [b"2", b"0", b"-1", b"9" * 15]
        assert outcomes[-1].records == store.get([key("n")])

    @pytest.mark.parametrize("value", [b"", b"text", b"1.5", b"0x1", b" 1", b"1" * 16])
    def test_adding_to_another_value_fails_its_group(
        self, store: StateStore, key: Keys, value: bytes
    ) -> None:
        _apply(store, Put(key("n"), value, TTL))
        assert not _apply(store, Put(key("a", "n"), b"", TTL), Add(key("n"), 1, TTL)).applied
        assert _values(store, key("a", "n"), key("n")) == [None, value]

    def test_an_expired_record_is_absent(self, store: StateStore, key: Keys) -> None:
        a, n, kept = key("a", "p"), key("n", "p"), key("kept", "p")
        store.commit([[Put(kept, b"", 0.05), Put(a, b"", TTL)], [Put(kept, b"", TTL)]])
        old = _apply(store, Put(a, b"", 0.05), Add(n, 5, 0.05))
        _wait_for_expiry(store, a)
        _wait_for_expiry(store, n)
        assert _listed(store, a.collection, "p", limit=1) == ["kept"]
        assert not _apply(store, Put(a, b"", TTL, _version(old))).applied
        assert _apply(store, Put(a, b"", TTL, ABSENT), Add(n, 1, TTL)).applied
        assert _values(store, n) == [b"1"]

    def test_a_scan_lists_one_partition_in_order(
        self, store: StateStore, key: Keys, collection: str
    ) -> None:
        names = ["10", "9", "B", "a", "é", "\uffff", "😀"]
        store.commit([[Put(key(name, "p"), name.encode(), TTL)] for name in [*names[::-1], "x"]])
        store.commit([[Put(key("c", "q"), b"", TTL)], [Put(key("p"), b"", TTL)]])
        _apply(store, Delete(key("x", "p")))
        assert all(_listed(store, collection, "p", limit) == names for limit in (1, 3, 7, 8))
        page = store.scan(collection, "p", "B", 1)
        assert page.records == {"a": store.get([key("a", "p")])[0]}
        assert _listed(store, collection, "none") == []

    def test_a_scan_goes_on_after_its_page_is_deleted(
        self, store: StateStore, key: Keys, collection: str
    ) -> None:
        store.commit([[Put(key(name, "p"), b"", TTL)] for name in "abcd"])
        page = store.scan(collection, "p", limit=2)
        store.commit([[Delete(key(name, "p"))] for name in page.records])
        assert list(store.scan(collection, "p", page.cursor or "z").records) == ["c", "d"]

    def test_thousands_of_groups_keep_their_order(self, store: StateStore, key: Keys) -> None:
        keys = [key(str(n)) for n in range(1250)]
        outcomes = store.commit([[Add(each, n, TTL)] for n, each in enumerate(keys * 2)])
        assert _values(store, *keys) == [b"%d" % (2 * n + 1250) for n in range(1250)]
        assert [outcome.records[0] for outcome in outcomes[1250:]] == store.get(keys)

    def test_threads_lose_no_update(self, store: StateStore, key: Keys) -> None:
        def count(_: int) -> None:
            record, done = None, 0
            while done < 15:
                total, version = (int(record.value), record.version) if record else (0, ABSENT)
                put = Put(key("a", "p"), b"%d" % (total + 1), TTL, version)
                outcome = _apply(store, put, Add(key("b", "p"), 1, TTL))
                record, done = outcome.records[0], done + outcome.applied

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(count, range(4)))
        assert _values(store, key("a", "p"), key("b", "p")) == [b"60", b"60"]

    def test_an_update_acts_on_the_record_and_not_on_a_wrong_guess(
        self, store: StateStore, key: Keys
    ) -> None:
        def double(found: Record | None) -> Write | None:
            return Put(key(""), found.value * 2, TTL) if found else None

        assert store.update(key(""), double) == Outcome(False, [None])
        (first,) = _apply(store, Put(key(""), b"a", TTL)).records
        assert all(store.update(key(""), double, guess=guess).applied for guess in (None, first))
        assert _values(store, key("")) == [b"aaaa"]

    def test_a_wrong_group_is_refused_before_anything_is_written(
        self, store: StateStore, key: Keys, collection: str
    ) -> None:
        wrong: list[list[Write]] = [
            [Delete(key("a")), Delete(key("b"))],
            [Delete(key("a")), Delete(key("a"))],
            [Delete(key("", "p"))],
            [Delete(Key("a:b", "c"))],
        ]
        for ttl in (0, -1, math.inf, math.nan):
            wrong.append([Put(key("a"), b"", ttl)])
        for group in wrong:
            with pytest.raises(ConfigurationError):
                store.commit([[Put(key("first"), b"", TTL)], group])
        assert store.get([key("first")]) == [None]
        with pytest.raises(ConfigurationError):
            store.scan(collection, "")
