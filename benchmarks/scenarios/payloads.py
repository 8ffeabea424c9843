"""What types, schemas and encryption add to each message, over plain dicts."""

import gc
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any

import msgspec
import pydantic

from babelqueue import BabelQueue
from babelqueue.gdpr import AesGcmCipher, EncryptedFields
from benchmarks.drivers.base import URN
from benchmarks.scenarios.overheads import record_overhead
from benchmarks.scenarios.workload import Workload


def order_type(base: Any, price_type: type = float) -> type:
    class Line(base):
        sku: str
        count: int
        price: price_type

    class Order(base):
        email: str
        lines: list[dataclass(Line) if base is object else Line]

    return dataclass(Order) if base is object else Order


LINE = {"sku": {"type": "string"}, "count": {"type": "integer"}, "price": {"type": "number"}}
SCHEMA = {
    "required": ["email", "lines"],
    "properties": {
        "email": {"type": "string", "x-gdpr-sensitive": True},
        "lines": {"type": "array", "items": {"properties": LINE}},
    },
}
FEATURES = {
    "Struct": (order_type(msgspec.Struct), None),
    "Struct with Decimal": (order_type(msgspec.Struct, Decimal), None),
    "dataclass": (order_type(object), None),
    "Pydantic": (order_type(pydantic.BaseModel), None),
    "schema": (dict, {URN: SCHEMA}),
    "schema and encryption": (dict, EncryptedFields({URN: SCHEMA}, AesGcmCipher(bytes(32)))),
}


def overhead(work: Workload, feature: str, lines: int) -> None:
    with_feature = partial(_round_trip, work, lines, *FEATURES[feature])
    record_overhead(work, partial(_round_trip, work, lines, dict, None), with_feature)


def _round_trip(like: Workload, lines: int, kind: Any, schemas: Any) -> Workload:
    work = Workload(like.driver, like.count, like.size)
    line = {"sku": "A-1000", "count": 2, "price": 19.95}
    plain = {"email": "ada@example.com", "lines": [line] * lines}
    is_model = issubclass(kind, pydantic.BaseModel)
    order = kind(**plain) if is_model else msgspec.convert(plain, kind)
    orders = (order for _ in range(work.count))
    if isinstance(schemas, EncryptedFields):
        orders = (schemas.encrypted(URN, each) for each in orders)
    handled = []

    def handler(order: kind) -> None:
        handled.append(type(order))

    with BabelQueue("memory://", schemas=schemas) as app:
        app.register(URN, handler)
        gc.collect()
        with work.timed("publish"):
            app.publish_many(URN, orders)
        with work.timed("consume"):
            app.consume(max_messages=work.count)
    work.expect_all(handled.count(kind), f"arrived as {kind.__name__}")
    return work
