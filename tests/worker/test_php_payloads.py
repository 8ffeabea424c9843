import json
from dataclasses import dataclass
from decimal import Decimal

import pytest

from babelqueue import BabelQueue
from babelqueue.redrive import redrive
from babelqueue.testing import drain

FROM_PHP = '{"job":"urn:x","data":[],"meta":{"id":"7","queue":"default"},"attempts":0}'


@dataclass
class Price:
    amount: Decimal = Decimal(0)


def test_an_empty_array_is_poison_until_the_app_reads_it_as_an_object(app):
    seen = []

    def handler(data: Price, meta, envelope):
        seen.append((data, envelope["data"]))

    app.register("urn:x", handler)
    app.transport.publish("default", FROM_PHP)
    drain(app)
    (item,) = redrive(app.transport, "default.dlq").items
    assert (item.reason, item.redriven, seen) == ("poison", True, [])

    lenient = BabelQueue(transport=app.transport, empty_array_as_object=True)
    lenient.register("urn:x", handler)
    assert drain(lenient) == 1
    assert seen == [(Price(), {})]


def test_its_error_names_the_option(app):
    app.transport.publish("default", FROM_PHP)
    drain(app)
    record = json.loads(app.transport.pop("default.dlq").body)
    assert "empty_array_as_object=True" in record["dead_letter"]["error"]


@pytest.mark.parametrize(("data", "reason"), [("[]", "failed"), ("[1]", "poison")])
def test_retries_keep_the_array_and_other_arrays_stay_poison(data, reason):
    with BabelQueue("memory://", empty_array_as_object=True) as app:
        app.register("urn:x", lambda data: 1 / 0)
        app.transport.publish("default", FROM_PHP.replace("[]", data))
        drain(app, raise_errors=False)
        record = json.loads(app.transport.pop("default.dlq").body)
    assert (record["data"], record["dead_letter"]["reason"]) == (json.loads(data), reason)
