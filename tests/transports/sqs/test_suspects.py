import time

import pytest

from babelqueue.transports.sqs.suspects import MOST_AT_ONCE, SECONDS_FOR_ONE_MORE, Suspects


def message(receives, age):
    system = {"ApproximateReceiveCount": str(receives)}
    if age is not None:
        system["ApproximateFirstReceiveTimestamp"] = str(int((time.time() - age) * 1000))
    return {"MessageId": "1", "Attributes": system}


@pytest.fixture
def suspects():
    return Suspects(lease=60)


@pytest.mark.parametrize(
    ("receives", "age", "is_suspect"),
    [(3, 9_000, False), (9, 60, False), (9, None, False), (4, 180, True), (4, 150, True)],
)
def test_a_suspect_has_had_the_receives_and_the_time_for_three_deaths(
    suspects, receives, age, is_suspect
):
    assert suspects.accuse(message(receives, age)) == is_suspect


def test_only_what_follows_a_survival_is_suspicious(suspects, monkeypatch):
    suspects.note_survival(message(4, 9_000))
    assert not suspects.accuse(message(8, 9_000))
    later = time.time() + 180
    monkeypatch.setattr(time, "time", lambda: later)
    assert not suspects.accuse(message(7, 9_000))
    assert suspects.accuse(message(8, 9_000))


def test_a_flood_of_slow_retries_is_tried_only_now_and_then(suspects, monkeypatch):
    def trials_until_refused():
        count = 0
        while count <= MOST_AT_ONCE and suspects.accuse(message(4, 9_000)):
            suspects.note_trial()
            count += 1
        return count

    monkeypatch.setattr(time, "monotonic", lambda: 0)
    assert trials_until_refused() == MOST_AT_ONCE
    monkeypatch.setattr(time, "monotonic", lambda: 2 * SECONDS_FOR_ONE_MORE)
    assert trials_until_refused() == 2
