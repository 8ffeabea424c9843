"""Spans and metrics, on every broker."""

from babelqueue import otel
from tests.contract.programs import URN
from tests.otel.conftest import Sdk

SYSTEMS = {None: "sqlite", "postgres": "postgresql", "sqs": "aws_sqs"}


def test_spans_and_metrics_name_the_broker(stage, broker):
    sdk = Sdk()
    app = sdk.instrument(stage.app(otel.wrap_handler(sdk.tracer, lambda data: None)))
    otel.publish(sdk.tracer, app, URN, {})
    app.consume(max_messages=1, timeout=20)
    points = [*sdk.points("messaging.client.sent.messages")]
    points += sdk.points("messaging.process.duration")
    system = SYSTEMS.get(broker.server) or broker.server.partition("_")[0]
    assert [each.attributes["messaging.system"] for each in sdk.spans() + points] == [system] * 6
