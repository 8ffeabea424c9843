import pytest

from babelqueue.transports.sqs.mapping import delivery_of


@pytest.mark.parametrize(("count", "attempts"), [("1", 0), ("9", 8), ("many", 0), (None, 0)])
def test_the_receive_count_gives_attempts(count, attempts):
    message = {"Body": "{}", "Attributes": {"ApproximateReceiveCount": count}}
    assert delivery_of(message, None).min_attempts == attempts
