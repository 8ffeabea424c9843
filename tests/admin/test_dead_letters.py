import pytest

from babelqueue.admin.dead_letters import DeadLetters, Selection
from babelqueue.exceptions import ConfigurationError, MessageNotFoundError


def test_errors_that_differ_only_in_numbers_are_one_group(app, fail):
    fail("timeout", "no order 17", "no order 18")
    largest, other = DeadLetters(app, "orders").summary()
    assert (largest.count, other.count) == (2, 1)
    assert largest.error.endswith("no order #")


def test_a_redrive_moves_the_selected_and_leaves_poison(app, fail):
    fail("timeout", "timeout", "no stock")
    app.transport.publish("orders.dlq", "not JSON")
    timeouts = DeadLetters(app, "orders", Selection(error="TIMEOUT"))
    assert timeouts.redrive(at_most=0).moved == {}
    assert timeouts.redrive(at_most=1).moved == {"orders": 1}
    rest = DeadLetters(app, "orders").redrive(to_queue="other")
    assert (rest.moved, rest.left.total(), rest.refused) == ({"other": 2}, 1, 0)


def test_a_delete_takes_no_more_than_was_counted(app, fail):
    fail("a", "b")
    letters = DeadLetters(app, "orders")
    agreed = letters.count()
    (later,) = fail("c")
    assert letters.delete(agreed) == 2
    assert DeadLetters(app, "orders").first().id == later


def test_a_missing_id_is_named(app, fail):
    letters = DeadLetters(app, "orders", Selection(ids=[*fail("a"), "missing"]))
    with pytest.raises(MessageNotFoundError, match="the id missing;"):
        letters.count()


def test_a_blank_filter_does_not_select_everything():
    with pytest.raises(ConfigurationError, match="blank"):
        Selection(error="")
