"""What holds for every body. The examples are the same on each run."""

import base64
import json

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from babelqueue.codec import EnvelopeCodec
from babelqueue.envelope import members, reading, records
from babelqueue.envelope.reading import Envelope, Poison, read
from babelqueue.envelope.reemit import reemit
from babelqueue.envelope.rules import INT64_MAX
from tests.envelope.bodies import CANONICAL

seeded = settings(
    derandomize=True, deadline=None, max_examples=300, suppress_health_check=[HealthCheck.too_slow]
)

# JSON is generated as text, because how a value is written is what must survive.
spaces = st.sampled_from(["", "", " ", "\r\n\t"])
strings = st.builds(json.dumps, st.text(max_size=8), ensure_ascii=st.booleans()) | st.sampled_from(
    [r'"\udc80"', r'"\ud83d"', r'"\/"', r'"\\"', '"}"', '"attempts"']
)
numbers = (
    st.integers().map(str)
    | st.floats(allow_nan=False, allow_infinity=False).map(repr)
    | st.sampled_from(
        ["-0", "10.0", "1E+2", "1e-400", "0.1234567890123456789", str(2**64), str(10**308)]
    )
)
overflows = st.sampled_from(["1e400", "1.7976931348623159e308", str(2 * 10**308), "9" * 4400])


def objects(names, values):
    member = st.builds("{2}{0}{2}:{2}{1}{2}".format, names, values, spaces)
    return st.lists(member, max_size=4).map(lambda members: "{" + ",".join(members) + "}")


def containers(values):
    arrays = st.lists(values, max_size=3).map(lambda items: f"[{','.join(items)}]")
    return arrays | objects(strings, values)


values = st.recursive(
    strings | numbers | st.sampled_from(["null", "true"]), containers, max_leaves=6
)
payloads = objects(strings, values)
known_names = st.sampled_from(
    [*json.loads(CANONICAL), "urn", "dead_letter", "timestamp", "id", "ts", "reason", "raw"]
).map(json.dumps)


@st.composite
def damaged(draw):
    start = draw(st.integers(0, len(CANONICAL)))
    end = start + draw(st.integers(0, 3))
    return (
        CANONICAL[:start] + draw(st.binary(max_size=3) | values.map(str.encode)) + CANONICAL[end:]
    )


@st.composite
def almost_canonical(draw):
    """One value of the canonical envelope is replaced, or comes after a repeat of its name."""
    name, value = draw(
        st.sampled_from(
            [("job", '"urn:x"'), ("trace_id", '"t"'), ("id", '"m"'), ("created_at", "5")]
            + [("attempts", "2"), ("data", '{"n":7}')]
            + [("n", "7")] * 6
        )
    )
    original = f'"{name}":{value}'
    changed = f'"{name}":{draw(values | overflows)}' + draw(st.sampled_from(["", f",{original}"]))
    return CANONICAL.replace(original.encode(), changed.encode())


loose_objects = objects(known_names, values | overflows | objects(known_names, values))
any_body = st.one_of(
    st.binary(),
    damaged(),
    almost_canonical(),
    st.builds("{1}{0}{1}".format, loose_objects, spaces).map(str.encode),
)


@seeded
@given(any_body)
def test_any_bytes_get_a_verdict(body):
    verdict = read(body)
    if isinstance(verdict, Poison):
        assert verdict.cause.encode()
    else:
        assert verdict.job
        assert 0 <= verdict.attempts <= INT64_MAX
        assert type(verdict.data) is type(verdict.meta) is dict


@seeded
@given(any_body)
def test_the_original_bytes_can_be_recovered_from_a_poison_record(body):
    record = records.poison_record(body, {"reason": "poison"})
    found = json.loads(record.decode(), parse_int=str)
    assert found.popitem() == ("dead_letter", {"reason": "poison"})
    before_block = record.removesuffix(b'"dead_letter":{"reason":"poison"}}').removesuffix(b",")
    is_splice = before_block + b"}" == body.strip(b" \t\r\n")
    if not is_splice:
        raw = found.pop("raw")
        is_base64 = found == {"raw_encoding": "base64"}
        assert is_base64 or not found
        assert (base64.b64decode(raw, validate=True) if is_base64 else raw.encode()) == body


@seeded
@given(any_body)
@example(b'{"raw":"it looks like a wrapper"}')
@example(b'{"raw":"AA==","raw_encoding":"base64"}')
def test_unpacking_a_poison_record_gives_its_body(body):
    unpacked, block = records.unpack(records.poison_record(body, {"reason": "poison"}))
    assert (unpacked.strip(b" \t\r\n"), block) == (body.strip(b" \t\r\n"), {"reason": "poison"})


@seeded
@given(any_body)
def test_the_fast_and_the_slow_split_agree(body):
    def outcome(split):
        try:
            found = split(body.decode())
        except ValueError as error:
            return str(error)
        return [(m.name, m.written_name, m.written_value, repr(m.value)) for m in found]

    assert outcome(members.split) == outcome(members._scan_members)


@seeded
@given(payloads, values, spaces, st.integers(0, INT64_MAX))
def test_reemitting_never_changes_data_or_unknown_members(data, unknown, space, attempts):
    body = f'{{"x":{unknown},"data"{space}:{space}{data}{space},"urn":"urn:x"}}'.encode()
    retried = reemit(body, attempts)
    record = records.failure_record(retried, records.block("failed", "q", attempts, 0))
    for emitted in (retried, record):
        assert f'"x":{unknown},"data":{data},'.encode() in emitted
        assert read(emitted).attempts == attempts


@seeded
@given(any_body)
def test_whatever_a_handler_may_see_reads_the_same_after_a_retry(body):
    before = read(body)
    if isinstance(before, Envelope):
        after = read(reemit(body, 9))
        assert after.as_dict() == before.as_dict() | {"attempts": 9}


@seeded
@given(any_body)
def test_the_fast_and_the_slow_reading_agree(body):
    fast, slow = read(body), reading._read_slowly(body)
    if isinstance(slow, Poison):
        assert fast == slow
        return
    assert (fast.job, fast.trace_id) == (slow.job, slow.trace_id)
    assert (fast.meta, fast.attempts) == (slow.meta, slow.attempts)
    assert repr(fast.data) == repr(slow.data)  # as 1 == 1.0 == True
    assert fast.as_dict() == slow.as_dict()


@seeded
@given(
    st.dictionaries(
        st.text(),
        st.recursive(st.none() | st.integers() | st.floats(-1e308, 1e308) | st.text(), st.lists),
        max_size=3,
    )
)
def test_a_written_payload_reads_back_unchanged(data):
    body = EnvelopeCodec.encode(EnvelopeCodec.make("urn:x", data))
    assert repr(EnvelopeCodec.decode(body)["data"]) == repr(data)
