import pytest
from msgspec.structs import replace

from babelqueue import BabelQueue, InMemoryTransport
from babelqueue.core.features import Feature
from babelqueue.exceptions import ConfigurationError, UnsupportedError


def publishing(**options):
    return lambda app: app.publish("urn:x", {}, **options)


def acknowledging(app):
    app.publish("urn:x", {})
    with app.receive():
        app.transaction(ack=True)


USES = {
    Feature.PRIORITY: ("priority", publishing(priority=1)),
    Feature.DEDUPE: ("dedupe_key", publishing(dedupe_key="k")),
    Feature.OWN_IDS: ("id", publishing(id="a")),
    Feature.ORDERED_KEYS: ("key", publishing(key="k")),
    Feature.BACKPRESSURE: (
        "max_pending",
        lambda app: BabelQueue(transport=app.transport, max_pending=9),
    ),
    Feature.ATOMIC_BATCHES: ("a transaction", BabelQueue.transaction),
    Feature.PUBLISH_WITH_ACK: ("ack=True", acknowledging),
}


def app_with(features):
    transport = InMemoryTransport()
    transport.traits = replace(transport.traits, name="Acme", features=frozenset(features))
    return BabelQueue(transport=transport)


@pytest.mark.parametrize("feature", USES)
def test_a_missing_feature_refuses_its_own_option_and_no_other(feature):
    name, use = USES[feature]
    with pytest.raises(UnsupportedError, match=f"Acme does not support {feature}, .*{name} needs"):
        use(app_with(set(Feature) - {feature}))
    use(app_with({feature, Feature.ATOMIC_BATCHES}))


def test_the_default_priority_needs_no_feature():
    assert app_with(()).publish("urn:x", {}, priority=0)


def test_a_broker_that_is_no_database_has_no_storage():
    with pytest.raises(UnsupportedError, match="Redis does not support database storage"):
        BabelQueue("redis://127.0.0.1").storage  # noqa: B018


@pytest.mark.parametrize(
    "options",
    [{"priority": 1.5}, {"ttl": 0}, {"id": " "}, {"on_conflict": "ignore"}, {"timeout": 1}],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        BabelQueue("memory://").publish("urn:x", {}, **options)
