import pytest

from babelqueue.admin.receipts import InvalidReceiptError, ack, pop, release
from babelqueue.exceptions import LeaseLostError, MessageNotFoundError


def test_a_receipt_outlives_its_pop_and_settles_once(redis_app, queue):
    redis_app.publish("urn:x", {})
    with pop(redis_app, queue) as (_, first):
        pass
    release(redis_app, queue, first)
    with pop(redis_app, queue) as (_, second):
        pass
    with pytest.raises(InvalidReceiptError):
        ack(redis_app, queue, "not a receipt")
    ack(redis_app, queue, second)
    with pytest.raises(LeaseLostError):
        ack(redis_app, queue, second)
    assert (redis_app.stats().ready, redis_app.stats().in_flight) == (0, 0)


def test_a_message_is_removed_only_if_the_block_succeeds(app):
    app.publish("urn:x", {})
    with pytest.raises(OSError), pop(app, "orders", then_ack=True):
        raise OSError
    assert app.stats().ready == 1
    with pop(app, "orders", then_ack=True) as (_, receipt):
        assert receipt is None
    assert app.stats().in_flight == 0
    with pytest.raises(MessageNotFoundError), pop(app, "orders"):
        pass
