import pytest

from babelqueue.transports.sqs.mapping import delivery_of, most_lease_expiries


@pytest.mark.parametrize(("count", "attempts"), [("1", 0), ("9", 8), ("many", 0), (None, 0)])
def test_the_receive_count_gives_attempts(count, attempts):
    message = {"Body": "{}", "Attributes": {"ApproximateReceiveCount": count}}
    assert delivery_of(message, None).min_attempts == attempts


@pytest.mark.parametrize(
    ("receives", "age", "most"),
    [(1, 9_000, 0), (4, 9_000, 3), (9, 61, 1), (9, 175, 3), (9, -90, 0)],
)
def test_lease_expiries_are_bounded_by_the_receives_and_by_the_age(receives, age, most):
    system = {"ApproximateReceiveCount": str(receives), "ApproximateFirstReceiveTimestamp": "1000"}
    assert most_lease_expiries({"Attributes": system}, 60, 1 + age) == most
