import json

import pytest

from babelqueue import Reject, Retry
from babelqueue.core.backoff import Backoff
from babelqueue.core.context import Call
from babelqueue.core.features import Traits
from babelqueue.core.messages import REASON_HEADER, Action, Delivery
from babelqueue.core.routes import Route, Routes
from babelqueue.worker.policy import Policy
from babelqueue.worker.settings import Settings

KNOWN = b'{"job":"urn:known","data":{"n":1.50},"attempts":0}'
UNKNOWN = b'{"job":"urn:other","attempts":1}'
NEWER = b'{"job":"urn:known","meta":{"schema_version":2}}'
AT_ONCE = Backoff(0)


def policy(route=None, traits=None, backoff=AT_ONCE, **settings):
    routes = Routes({"retry_backoff": 0})
    routes["urn:known"] = route or Route(lambda data: None, backoff=backoff)
    traits = Traits(name="test", renew_every=None, **(traits or {}))
    return Policy(
        "q",
        "q.dlq",
        routes,
        Settings(**{"max_attempts": 3, **settings}),
        traits,
        lambda: 1000.0,
        lambda: 0.25,
    )


def fail(rules, body, error):
    return rules.conclude(rules.admit(Delivery(body, None), None), error)


def block_of(settlement):
    assert (settlement.action, settlement.copy.queue) == (Action.DEAD_LETTER, "q.dlq")
    return json.loads(settlement.copy.body)["dead_letter"]


def test_a_failure_with_attempts_left_is_retried_with_only_the_count_changed():
    settlement = fail(policy(), KNOWN, ValueError("no"))
    assert (settlement.action, settlement.copy.queue) == (Action.RETRY, "q")
    assert settlement.copy.body == KNOWN.replace(b'"attempts":0', b'"attempts":1')


def test_a_brokers_count_of_receives_adds_to_what_the_body_had_used():
    rules, body = policy(max_attempts=5), KNOWN.replace(b'"attempts":0', b'"attempts":2')
    calls = [
        rules.admit(Delivery(body, None, min_attempts=receives), None) for receives in range(3)
    ]
    actions = [rules.conclude(call, ValueError()).action for call in calls]
    assert actions == [Action.RETRY, Action.RETRY, Action.DEAD_LETTER]


def test_the_last_failure_is_recorded():
    block = block_of(fail(policy(max_attempts=1), KNOWN, ValueError("no")))
    assert block == {
        "reason": "failed",
        "error": "no",
        "exception": "ValueError",
        "failed_at": 1_000_000,
        "original_queue": "q",
        "attempts": 1,
        "lang": "python",
        "traceback": "ValueError: no\n",
    }


def test_the_last_failure_is_dropped_when_dead_letters_are_off():
    assert fail(policy(max_attempts=1, dead_letter=False), KNOWN, OSError()).action is Action.ACK


@pytest.mark.parametrize("error", [Reject("never"), KeyError("never")])
def test_permanent_errors_skip_the_remaining_attempts(error):
    rules = policy(Route(lambda data: None, permanent=(LookupError,)))
    assert block_of(fail(rules, KNOWN, error))["attempts"] == 1


def test_a_handler_can_have_its_own_number_of_attempts():
    rules = policy(Route(lambda data: None, max_attempts=2), max_attempts=1)
    assert fail(rules, KNOWN, OSError()).action is Action.RETRY


def test_retry_chooses_the_delay_and_still_uses_an_attempt():
    assert fail(policy(backoff=Backoff(5)), KNOWN, Retry(after=60)).copy.delay == 60
    assert fail(policy(backoff=Backoff(5)), KNOWN, Retry()).copy.delay == 5
    assert block_of(fail(policy(max_attempts=1), KNOWN, Retry(after=60)))["exception"] == "Retry"


@pytest.mark.parametrize(
    ("backoff", "failures", "delay"),
    [
        (Backoff(0), 5, 0),
        (Backoff(0, 2), 10_000, 0),
        (Backoff(3, 2), 1, 3),
        (Backoff(3, 2), 4, 24),
        (Backoff(3, 2, 10), 4, 10),
        (Backoff(3, 2, 10), 2**63, 10),
        (Backoff(3, 2), 10_000, 365 * 24 * 3600),
        (Backoff(3, 2, 10, "full"), 4, 2.5),
    ],
)
def test_backoff_grows_to_its_cap(backoff, failures, delay):
    assert backoff.after(failures, 0.25) == delay


def test_each_strategy_for_an_unknown_urn():
    def admit(strategy, **settings):
        return policy(on_unknown_urn=strategy, **settings).admit(Delivery(UNKNOWN, None), None)

    assert admit("delete").action is Action.ACK
    assert (admit("release").action, admit("release").delay) == (Action.RELEASE, 1)
    assert admit("release", unknown_urn_release_delay=7).delay == 7
    block = block_of(admit("dead_letter", dead_letter=False))
    assert (block["reason"], block["attempts"]) == ("unknown_urn", 1)
    assert isinstance(admit("fail"), Call)
    assert block_of(fail(policy(max_attempts=2), UNKNOWN, OSError()))["reason"] == "unknown_urn"


@pytest.mark.parametrize(
    ("settings", "unrecorded", "action"),
    [
        ({}, Action.ACK, Action.DEAD_LETTER),
        ({"dead_letter": False}, Action.ACK, Action.ACK),
        ({"dead_letter": False}, Action.LEAVE, Action.LEAVE),
        ({"dead_letter": False}, Action.DEAD_LETTER, Action.DEAD_LETTER),
        ({"dead_letter": False, "on_unknown_urn": "dead_letter"}, Action.LEAVE, Action.DEAD_LETTER),
        ({"on_unknown_urn": "delete"}, Action.LEAVE, Action.ACK),
        ({"on_unknown_urn": "delete"}, Action.DEAD_LETTER, Action.DEAD_LETTER),
    ],
)
@pytest.mark.parametrize(
    ("trait", "body"), [("unrecorded_poison", b"[]"), ("unrecorded_version", NEWER)]
)
def test_the_fate_of_what_cannot_be_read(trait, body, settings, unrecorded, action):
    rules = policy(traits={trait: unrecorded}, **settings)
    assert rules.admit(Delivery(body, None), None).action is action


@pytest.mark.parametrize("version", [None, "", " \t", "1"])
def test_these_stated_versions_pass(version):
    assert isinstance(policy().admit(Delivery(KNOWN, None, version=version), None), Call)


@pytest.mark.parametrize(
    ("body", "version"), [(b"\xff", "2"), (KNOWN, "01"), (KNOWN, "\xa0"), (NEWER, None)]
)
def test_an_unsupported_version_is_kept_byte_for_byte(body, version):
    settlement = policy().admit(Delivery(body, None, version=version), None)
    assert (settlement.action, settlement.copy.body) == (Action.DEAD_LETTER, body)


def test_the_brokers_count_replaces_or_raises_the_bodys():
    def attempts(**count):
        call = policy().admit(Delivery(UNKNOWN, None, **count), None)
        assert call.envelope.as_dict()["attempts"] == call.envelope.attempts
        return call.envelope.attempts

    assert (attempts(attempts=0), attempts(min_attempts=0), attempts(min_attempts=4)) == (0, 1, 4)


@pytest.mark.parametrize("body", [KNOWN, b"x" * 50, b"x" * 500])
def test_a_record_that_would_be_too_large_is_the_original_with_a_header(body):
    rules = policy(traits={"max_message_bytes": 60}, max_attempts=1)
    settlement = rules.admit(Delivery(body, None, {"a": "b"}), None)
    if isinstance(settlement, Call):
        settlement = rules.conclude(settlement, ValueError("no"))
    assert settlement.copy.body == body
    assert settlement.copy.headers == {"a": "b", REASON_HEADER: settlement.error}


@pytest.mark.parametrize("data", [b"{}", b'""'])
def test_a_native_laravel_job_is_left_for_php_by_default(data):
    body = b'{"uuid":"1","displayName":"Ship","job":"Handler@call","attempts":0,"data":%s}' % data
    assert policy().admit(Delivery(body, None), None).action is Action.RELEASE
    strict = policy(on_unknown_urn="dead_letter")
    assert strict.admit(Delivery(body, None), None).action is Action.DEAD_LETTER
