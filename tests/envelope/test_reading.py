import pytest

from babelqueue.envelope.reading import Envelope, Poison, read
from babelqueue.envelope.rules import INT64_MAX, INT64_MIN
from babelqueue.envelope.summary import Summary, summarize
from tests.envelope.bodies import CANONICAL, nested, with_job


def test_the_canonical_envelope_is_read_whole():
    meta = {"id": "m", "queue": "q", "lang": "php", "schema_version": 1, "created_at": 5}
    assert read(CANONICAL) == Envelope("urn:x", "t", {"n": 7}, meta, 2)
    assert summarize(CANONICAL) == Summary("urn:x", "t", "m", "php", 1, 5, 2)


@pytest.mark.parametrize(
    "members", ["", '"trace_id":null,"data":null,"meta":null,"attempts":null,"dead_letter":null']
)
def test_absent_and_null_members_are_empty(members):
    envelope = read(with_job(members))
    assert (envelope.trace_id, envelope.data, envelope.meta, envelope.attempts) == ("", {}, {}, 0)


@pytest.mark.parametrize(
    "body",
    [
        *[b"", b" ", b"null", b"[]", b"7", b'"text"', b"{", b'{"job":"urn:x",}', b"{'job':'x'}"],
        b"\xef\xbb\xbf" + CANONICAL,
        CANONICAL + b"{}",
        CANONICAL + b"\x0c",
        CANONICAL.replace(b"7", b"NaN"),
        CANONICAL.replace(b"7", b"07"),
        CANONICAL.replace(b"7", b'"line\nbreak"'),
        with_job('"unknown":-Infinity'),
    ],
)
def test_anything_but_one_json_object_is_poison(body):
    assert "not one JSON object" in read(body).cause
    assert summarize(body) == Summary()


@pytest.mark.parametrize(
    "body",
    [
        CANONICAL.replace(b"7", b'"\xff"'),
        CANONICAL.replace(b'"n"', b'"\xed\xb2\x80"'),
        b'{"job":"urn:x","unknown":"\xc3"}',
        b'{"job":"urn:x","\xff":1}',
    ],
)
def test_invalid_utf8_anywhere_is_poison(body):
    assert "UTF-8" in read(body).cause


STRINGS = ["/trace_id", "/meta/id", "/meta/queue", "/meta/lang"] + [
    f"/dead_letter/{name}" for name in ("reason", "error", "exception", "original_queue", "lang")
]
INTEGERS = ["/attempts", "/meta/schema_version", "/meta/created_at"] + [
    f"/dead_letter/{name}" for name in ("failed_at", "attempts")
]
OBJECTS = ["/data", "/meta", "/dead_letter"]
NOT_INTEGERS = ["1.0", "1e2", "true", '"1"', str(INT64_MAX + 1), str(INT64_MIN - 1), "9" * 5000]


def member(pointer, *values):
    _, *parents, name = pointer.split("/")
    written = ",".join(f'"{name}":{value}' for value in values)
    return f'"{parents[0]}":{{{written}}}' if parents else written


@pytest.mark.parametrize(
    ("pointer", "right", "wrong"),
    [(pointer, '"a"', ["1", "false", "[]", "{}"]) for pointer in STRINGS]
    + [(pointer, str(INT64_MAX), NOT_INTEGERS) for pointer in INTEGERS]
    + [(pointer, "{}", ["[]", '""', "0", "false"]) for pointer in OBJECTS],
)
def test_a_known_member_of_the_wrong_type_is_poison_in_any_occurrence(pointer, right, wrong):
    assert isinstance(read(with_job(member(pointer, right, "null"))), Envelope)
    for value in wrong:
        for values in ([value], [value, right], [right, value]):
            assert read(with_job(member(pointer, *values))).cause.startswith(f"{pointer} must be")


def test_an_empty_php_array_as_data_names_the_option_that_accepts_it():
    assert "empty_array_as_object=True" in read(with_job('"data":[]')).cause


@pytest.mark.parametrize("number", ["1e400", "-1e400", "9" * 309, "9" * 5000], ids=lambda n: n[:6])
def test_a_number_too_large_for_a_double_is_poison_only_inside_data(number):
    for written in (number, f"[{number}]", f'{number},"n":1'):
        assert "too large" in read(CANONICAL.replace(b"7", written.encode())).cause
    assert isinstance(read(with_job(f'"unknown":{number},"meta":{{"x":{number}}}')), Envelope)


def test_long_integers_and_lone_surrogates_reach_the_handler():
    body = with_job(rf'"data":{{"n":{10**300 + 1},"cut":"\ud83d"}}')
    assert read(body).data == {"n": 10**300 + 1, "cut": "\ud83d"}


def test_a_summary_is_valid_utf8_even_with_lone_surrogates():
    assert summarize(rb'{"job":"urn:\udc80"}').urn.encode() == rb"urn:\udc80"


def test_nesting_works_to_512_levels_and_is_poison_when_too_deep_to_parse():
    assert isinstance(read(with_job(f'"data":{nested(512)}')), Envelope)
    assert "too deeply" in read(with_job(f'"data":{nested(200_000)}')).cause


def test_negative_attempts_count_as_none():
    assert read(CANONICAL.replace(b'"attempts":2', b'"attempts":-2')).attempts == 0


@pytest.mark.parametrize(
    ("members", "identity", "warning"),
    [
        ('"urn":"b"', "b", None),
        ('"job":"a","urn":"b"', "a", "/urn"),
        ('"job":" \\t","urn":"b"', "b", None),
        ('"job":null,"urn":"b"', "b", None),
        ('"job":7,"urn":"b"', "b", "/job"),
        ('"job":"a","urn":7', "a", None),
        ('"job":" a "', " a ", None),
        ('"job":"\\u00a0"', "\u00a0", None),
        ('"job":"a","job":"c"', "c", None),
        ('"j\\u006fb":"a"', "a", None),
    ],
)
def test_identity_is_job_or_else_urn(caplog, members, identity, warning):
    envelope = read(f"{{{members}}}".encode())
    assert envelope.as_dict() == {"job": identity}
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


@pytest.mark.parametrize(
    "body",
    [b"{}", b'{"Job":"a"}', b'{"job":7}', b'{"urn":""}', CANONICAL.replace(b"urn:x", b" \\u000b")],
)
def test_a_body_without_an_identity_is_poison(body):
    verdict = read(body)
    assert isinstance(verdict, Poison)
    assert "no URN" in verdict.cause


def test_forbidden_members_are_dropped_with_a_warning_each(caplog):
    meta = '"meta":{"max_retries":1,"attempts":1,"source":1,"ts":1,"kept":1}'
    envelope = read(with_job(f'"timestamp":1,{meta},"ts":1'))
    assert envelope.as_dict() == {"job": "urn:x", "meta": {"kept": 1}, "ts": 1}
    assert [message.split()[-1] for message in caplog.messages] == [
        "/timestamp",
        *["/meta/max_retries", "/meta/attempts", "/meta/source", "/meta/ts"],
    ]
