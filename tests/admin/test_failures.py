import msgspec
import pytest

from babelqueue.admin import browsing, failures, grouping
from babelqueue.admin.failures import Count, Selection
from babelqueue.core.messages import Outgoing
from babelqueue.envelope.summary import Summary
from babelqueue.exceptions import ConfigurationError


def to_the_end(step, app, selection=None):
    result = step(app, "orders", selection, seconds=0)
    while not result.is_complete:
        stored = msgspec.json.decode(msgspec.json.encode(result), type=type(result))
        result = step(app, "orders", selection, stored, seconds=0)
    return result


def dead(app):
    return browsing.page(app, "orders", "dead").messages


def test_groups_build_up_over_steps(app, fail):
    fail("order 1 is gone", "no stock", "order 22 is gone", "order 333 is gone")
    first = failures.group(app, "orders", seconds=0)
    assert (first.looked_at, first.is_complete) == (1, False)
    gone, stock = to_the_end(failures.group, app).groups
    assert [(it.count, it.error) for it in (gone, stock)] == [
        (3, "Reject: order # is gone"),
        (1, "Reject: no stock"),
    ]
    times = [it.failed_at for it in dead(app) if "gone" in it.error]
    assert (gone.first_failed_at, gone.last_failed_at) == (min(times), max(times))
    assert browsing.get(app, "orders", stock.example_ref).error == "no stock"


@pytest.mark.parametrize(
    "errors",
    [
        ("timed out after 30s", "timed out after 2.5s"),
        ("no user_17", "no user_4812"),
        ("no cus_9s6XKzkNRiz8i3", "no cus_NffrFeUfNV2Hib"),
        ("<Order at 0x7f3a2c1d>", "<Order at 0x55d0c0ffee00>"),
        ("0b4e7a0e-5fe1-4c5e-9d57-3f6a1c2d8e90", "abcdefab-cdef-4abc-abcd-efabcdefabcd"),
        ("10.0.0.7:5432 refused", "192.168.1.20:6432 refused"),
        ("id 1 " + "long " * 50, "id 1000000 " + "long " * 50),
    ],
)
def test_errors_that_differ_only_in_numbers_and_ids_are_one_group(app, fail, errors):
    fail(*errors, "another")
    assert [it.count for it in to_the_end(failures.group, app).groups] == [2, 1]


def test_the_number_of_groups_is_bounded(app, fail, monkeypatch):
    monkeypatch.setattr(grouping, "MAX_GROUPS", 2)
    fail("one", "two", "three", "four")
    others, *groups = to_the_end(failures.group, app).groups
    assert (others.count, others.key, len(groups)) == (2, None, 2)


def test_a_group_is_redriven_without_its_later_arrivals(app, fail):
    ids = fail("order 1 is gone", "no stock", "order 2 is gone")
    key = to_the_end(failures.group, app).groups[0].key
    counted = to_the_end(failures.count, app, Selection(group=key))
    later, progress = fail("order 3 is gone"), []
    for moved in ({"orders": 2}, {}):
        assert failures.redrive(app, counted, on_progress=progress.append).moved == moved
    assert (counted.total, sum(progress)) == (2, 2)
    assert [it.id for it in dead(app)] == [ids[1], *later]


def test_a_later_arrival_with_no_time_of_failure_does_not_take_a_counted_place(app, fail):
    fail("one", "two")
    counted = to_the_end(failures.count, app)
    browsing.delete(app, "orders", dead(app)[0].ref)
    app.transport.send([Outgoing("orders.dlq", b"foreign", Summary())])
    assert (counted.total, failures.delete(app, counted)) == (2, 1)
    assert [it.body for it in dead(app)] == [b"foreign"]


def test_chosen_dead_letters_are_redriven(app, fail):
    ids = fail("one", "two", "three")
    counted = failures.count_chosen(app, "orders", [it.ref for it in dead(app)[1:]] * 2)
    assert (counted.total, failures.redrive(app, counted).moved) == (2, {"orders": 2})
    assert [it.id for it in dead(app)] == ids[:1]


def test_a_count_of_none_touches_none(app, fail):
    fail("one")
    for counted in (
        failures.count_chosen(app, "orders", []),
        Count(queue="orders", fingerprints=b""),
    ):
        assert (failures.delete(app, counted), failures.redrive(app, counted).moved) == (0, {})


def test_a_waiting_message_cannot_be_chosen_as_dead(app):
    app.publish("urn:x", {})
    (ready,) = browsing.page(app, "orders", "ready").messages
    with pytest.raises(ConfigurationError, match="not a dead letter"):
        failures.count_chosen(app, "orders", [ready.ref])
