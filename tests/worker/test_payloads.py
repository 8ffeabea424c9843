import enum
import functools
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal, Optional
from uuid import UUID

import msgspec
import pydantic
import pytest
from typing_extensions import TypedDict

from babelqueue.core.steps import Run, wrap_handler
from babelqueue.exceptions import ConfigurationError
from tests.payloads import SECRET, URN, deliver, drain, received

DIGITS = "0.12345678901234567890"
FIELDS = {"id": UUID(int=7), "at": datetime(2026, 1, 2, tzinfo=UTC), "total": Decimal("10.50")}
WRITTEN = f'"id":"{UUID(int=7)}","at":"2026-01-02T00:00:00Z"'


@dataclass
class AsDataclass:
    id: UUID
    at: datetime
    total: Decimal


class AsStruct(msgspec.Struct):
    id: UUID
    at: datetime
    total: Decimal


class AsTypedDict(TypedDict):
    id: UUID
    at: datetime
    total: Decimal


class AsModel(pydantic.BaseModel):
    id: UUID
    at: datetime
    total: Decimal


class AsStrictModel(AsModel, strict=True):
    pass


KINDS = [AsDataclass, AsStruct, AsTypedDict, AsModel, AsStrictModel]
every_kind = pytest.mark.parametrize("kind", KINDS)


def passing(handler):
    def around(data, meta, envelope):
        return (yield Run(data))

    return wrap_handler(handler, around)


def changing(handler):
    def around(data, meta, envelope):
        data["id"] = str(UUID(int=8))
        return (yield Run(data))

    return wrap_handler(handler, around)


def decorated(handler):
    @functools.wraps(handler)
    def wrapper(*args):
        return handler(*args)

    return wrapper


def spelt_out(handler):
    @functools.wraps(handler)
    def wrapper(data, meta):
        return handler(data)

    return wrapper


@every_kind
def test_a_typed_payload_arrives_as_it_was_published(app, kind):
    got = []

    @app.handler(URN)
    async def handler(order: kind, meta):
        got.append(order)

    app.publish(URN, kind(**FIELDS))
    app.publish_many(URN, [kind(**FIELDS)])
    assert drain(app) is None
    assert got == [kind(**FIELDS)] * 2


@every_kind
@pytest.mark.parametrize("wrap", [lambda h: h, passing, changing, decorated, spelt_out])
@pytest.mark.parametrize("extra", ["", r',"cut":"\udc80"'])
def test_a_decimal_gets_every_digit_of_a_number(app, kind, wrap, extra):
    order = received(app, kind, f'{{{WRITTEN},"total":{DIGITS}{extra}}}', wrap)
    fields = order if kind is AsTypedDict else {name: getattr(order, name) for name in FIELDS}
    assert str(fields["total"]) == DIGITS
    assert fields["id"] == UUID(int=8 if wrap is changing else 7)


@pytest.mark.parametrize("base", [msgspec.Struct, pydantic.BaseModel])
def test_other_numbers_beside_a_decimal_stay_floats(app, base):
    class Mixed(base):
        id: str
        prices: list[Decimal]
        rate: float
        other: Any

    mixed = received(app, Mixed, '{"id":"","prices":[1.10,2],"rate":1.10,"other":1.10}', changing)
    assert list(map(str, mixed.prices)) == ["1.10", "2"]
    assert (mixed.rate, mixed.other) == (1.1, 1.1)
    app.publish(URN, {"other": mixed.other})


def test_types_nest_and_form_unions(app):
    class Paid(msgspec.Struct, tag=True):
        raw: msgspec.Raw
        by_id: dict[int, bytes]

    class Lost(msgspec.Struct, tag=True):
        pass

    @dataclass
    class Holder:
        model: AsModel

    paid = received(app, Paid | Lost, '{"type":"Paid","raw":[1.10],"by_id":{"1":"YWI="}}')
    assert paid == Paid(msgspec.Raw(b"[1.10]"), {1: b"ab"})
    holder = received(app, Holder, f'{{"model":{{{WRITTEN},"total":10.50}}}}')
    assert holder == Holder(AsModel(**FIELDS))
    assert received(app, dict[str, Decimal], '{"a":1.10}') == {"a": Decimal("1.10")}


@pytest.mark.parametrize(
    "kind",
    [
        *(dict, Mapping, Any, object, dict[str, str], Mapping[str, Any], dict | None),
        *(typing.Dict, Optional[dict[str, list[int]]], "dict[str, Any]", "MutableMapping"),  # noqa: UP006, UP045
    ],
)
def test_these_annotations_give_the_plain_dict(app, kind):
    assert received(app, kind, {"n": 1}) == {"n": 1}


def test_only_the_payloads_annotation_is_resolved(app):
    got = []

    def function(order: "AsStruct", meta: "Unknown") -> "Unknown":  # noqa: F821
        got.append(order)

    def with_extra(extra: "Unknown", order: "AsStruct"):  # noqa: F821
        got.append(order)

    class Service:
        def __call__(self, order: "AsStruct"):
            got.append(order)

    for handler in function, functools.partial(with_extra, 1), Service(), Service().__call__:
        assert deliver(app, handler, f'{{{WRITTEN},"total":"10.50"}}') is None
    assert got == [AsStruct(**FIELDS)] * 4


def test_an_argument_that_a_decorator_adds_is_not_the_payload(app):
    got = []

    def inner(session: Opaque, data):
        got.append(data)

    deliver(app, functools.wraps(inner)(lambda data: inner(Opaque(), data)), {"n": 1})
    assert got == [{"n": 1}]


def test_a_wrapper_called_directly_takes_a_dict_or_the_type():
    def handler(order: AsStruct):
        return order

    order = AsStruct(**FIELDS)
    assert passing(handler)(order) is order
    assert passing(handler)(msgspec.to_builtins(order)) == order


class Opaque:
    pass


@dataclass
class HoldsOpaque:
    inner: list[Opaque]


class Unfinished(pydantic.BaseModel):
    inner: "Unknown"  # noqa: F821


@pytest.mark.parametrize("kind", ["Unknown", int, list[int], Opaque, HoldsOpaque, Unfinished])
def test_an_unusable_annotation_raises_at_registration(app, kind):
    def on_order(order: kind): ...

    with pytest.raises(ConfigurationError, match="on_order cannot get its payload as"):
        app.register(URN, on_order)


class Colour(enum.Enum):
    RED = "red"


class Line(msgspec.Struct, forbid_unknown_fields=True):
    count: Annotated[int, msgspec.Meta(ge=1)]
    colour: Colour = Colour.RED
    size: Literal["s"] = "s"
    by_name: dict[str, int] = {}
    note: str = ""

    def __post_init__(self):
        if self.note:
            raise ValueError(f"bad note {self.note}")


@dataclass
class Basket:
    lines: list[Line]


class LineModel(pydantic.BaseModel, extra="forbid"):
    count: int = pydantic.Field(ge=1)
    colour: Colour = Colour.RED
    size: Literal["s"] = "s"
    by_name: dict[str, int] = {}
    note: str = ""

    @pydantic.model_validator(mode="after")
    def check(self):
        if self.note:
            raise ValueError(f"bad note {self.note}")
        return self


class BasketModel(pydantic.BaseModel):
    lines: list[LineModel]


@pytest.mark.parametrize("kind", [Basket, BasketModel])
@pytest.mark.parametrize(
    ("line", "path"),
    [
        ({}, "lines[0].count: missing"),
        ({"count": SECRET}, "lines[0].count: "),
        ({"count": 0}, "lines[0].count: "),
        ({"count": 1, "colour": SECRET}, "lines[0].colour: "),
        ({"count": 1, "size": SECRET}, "lines[0].size: "),
        ({"count": 1, "by_name": {SECRET: SECRET}}, "lines[0].by_name.*: "),
        ({"count": 1, SECRET: 1}, "lines[0]"),
        ({"count": 1, "note": SECRET}, "lines[0]: "),
    ],
)
def test_a_misfit_is_dead_at_once_with_its_path_and_no_value(app, caplog, kind, line, path):
    errors = []
    app.on("dead")(lambda event: errors.append(event.error))

    def handler(basket: kind):
        raise AssertionError

    record = deliver(app, handler, {"lines": [line]})["dead_letter"]
    assert (record["attempts"], record["exception"]) == (1, "PayloadMismatchError")
    assert path in record["error"]
    assert SECRET not in str(record) + caplog.text
    assert (errors[0].__context__, errors[0].__cause__) == (None, None)
