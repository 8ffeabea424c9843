import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import msgspec
import pydantic
import pytest

from babelqueue import BabelQueue, EnvelopeCodec
from babelqueue.exceptions import InvalidPayloadError


@dataclass
class Box:
    value: Any


class StructBox(msgspec.Struct):
    value: Any


class ModelBox(pydantic.BaseModel):
    value: Any


BOXES = [dict, Box, StructBox, ModelBox]


def written(data):
    return EnvelopeCodec.encode(EnvelopeCodec.make("urn:test:box", data))


@pytest.mark.parametrize("outer", BOXES)
@pytest.mark.parametrize("inner", BOXES)
@pytest.mark.parametrize("bad", [math.nan, -math.inf, Decimal("NaN"), Decimal("Infinity"), 10**400])
def test_what_json_cannot_hold_is_refused_at_any_depth(outer, inner, bad):
    with pytest.raises(InvalidPayloadError, match=r"^/data/value/0/value is"):
        written(outer(value=[inner(value=bad)]))


@pytest.mark.parametrize("outer", BOXES)
@pytest.mark.parametrize("inner", [dict, Box, ModelBox])
def test_boxes_nest_and_words_are_not_numbers(outer, inner):
    body = written(outer(value=inner(value=[None, "NaN", "Infinity"])))
    assert json.loads(body)["data"] == {"value": {"value": [None, "NaN", "Infinity"]}}


@pytest.mark.parametrize("box", [dict, Box, StructBox])
@pytest.mark.parametrize("bad", [object(), "\udc80"])
def test_an_unwritable_field_is_named(box, bad):
    with pytest.raises(InvalidPayloadError, match=r"^/data/value "):
        written(box(value=bad))


def test_what_pydantic_cannot_write_is_refused():
    with pytest.raises(InvalidPayloadError, match="cannot be written as JSON"):
        written(ModelBox(value=object()))


@pytest.mark.parametrize("data", [Box, b"{}", {1}, pydantic.RootModel[list[int]]([1]), object()])
def test_a_payload_must_be_an_object(data):
    with pytest.raises(InvalidPayloadError, match="must be a JSON object"):
        written(data)


@pytest.mark.parametrize("box", [dict, Box, StructBox])
def test_how_values_beyond_json_are_written(box):
    value = [b"ab", Decimal("1.10"), {3}, {1: 2}, msgspec.Raw(b"1.10")]
    assert '["YWI=","1.10",[3],{"1":2},1.10]' in written(box(value=value))


def test_fields_go_by_their_names_on_the_wire():
    class Renamed(msgspec.Struct, rename="camel"):
        order_id: int

    class Aliased(pydantic.BaseModel):
        order_id: int = pydantic.Field(alias="orderId")

    @pydantic.dataclasses.dataclass
    class AliasedDataclass:
        order_id: int = pydantic.Field(alias="orderId")

    assert '"data":{"orderId":7}' in written(AliasedDataclass(orderId=7))
    assert '"data":{"orderId":7}' in written(Renamed(7))
    assert '"data":{"orderId":7}' in written(Aliased(orderId=7))


@pytest.mark.parametrize("box", [dict, Box, StructBox])
@pytest.mark.parametrize("raw", [b"", b'1},"job":"urn:other","x":{"y":1', b'"\xff"', b"1e999"])
def test_raw_json_is_checked_like_any_other_value(box, raw):
    with pytest.raises(InvalidPayloadError, match=r"^/data/value is"):
        written(box(value=msgspec.Raw(raw)))


@pytest.mark.parametrize("box", [dict, Box])
def test_a_model_that_holds_an_iterator_is_read_once_for_every_subscriber(box):
    class Order(pydantic.BaseModel):
        lines: Iterable[int]

    app = BabelQueue("memory://", subscribers={"default": ["a", "b"]})
    app.publish("urn:x", {"order": box(value=Order(lines=[1, 2, 3]))})
    for queue in ("default.a", "default.b"):
        assert '"lines":[1,2,3]' in app.transport.pop(queue).body


@pytest.mark.parametrize("box", [dict, Box])
@pytest.mark.parametrize(
    ("keys", "problem"),
    [({1: "a", "1": "b"}, "two keys"), ({None: 1}, "a key"), ({(1,): 1}, "a key")],
)
def test_keys_that_would_not_read_back_are_refused(box, keys, problem):
    with pytest.raises(InvalidPayloadError, match=f"^/data/value has {problem}"):
        written(box(value=keys))


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: {"login": model}])
def test_a_secret_is_not_published_as_asterisks(wrap):
    class Login(pydantic.BaseModel):
        password: pydantic.SecretStr

    class Revealed(Login):
        @pydantic.field_serializer("password", when_used="json")
        def reveal(self, password):
            return password.get_secret_value()

    with pytest.raises(InvalidPayloadError, match="SecretStr as asterisks"):
        written(wrap(Login(password="hunter2")))
    assert "hunter2" in written(wrap(Revealed(password="hunter2")))
    assert "**********" in written(wrap(ModelBox(value="**********")))
