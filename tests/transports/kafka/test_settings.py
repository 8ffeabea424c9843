import pytest

from babelqueue.exceptions import ConfigurationError
from babelqueue.kafka_retry import RetryReinjector
from babelqueue.kafka_transport import KafkaTransport
from babelqueue.transports.kafka.settings import Settings

URL = "kafka://127.0.0.1:9092"


@pytest.mark.parametrize(
    ("url", "named"),
    [
        ("kafka://", "host:port"),
        (f"{URL}/orders", "host:port"),
        (f"{URL}?groupid=a", "groupid"),
        (f"{URL}?group_id=", "group_id"),
        (f"{URL}?linger.mss=1", "linger.mss"),
        (f"{URL}?batch.size=big", "batch.size"),
        (f"{URL}?security.protocol=TLS", "security.protocol"),
        (f"{URL}?request.required.acks=1", "acks"),
        (f"{URL}?enable.auto.commit=true", "settled"),
        (f"{URL}?retry_tiers_ms=30,5", "ascending"),
        (f"{URL}?retry_tiers_ms=5s", "retry_tiers_ms"),
        (f"{URL}?partitions=0", "partitions"),
        (f"{URL}?delivery_timeout=0", "delivery_timeout"),
    ],
)
def test_a_wrong_url_is_refused_at_construction(url, named):
    with pytest.raises(ConfigurationError, match=named):
        KafkaTransport(url)


def test_a_login_and_dotted_settings_reach_the_client():
    url = (
        "kafka://ada:p%40ss@127.0.0.1:1,[::1]:2?security.protocol=SASL_SSL"
        "&sasl.mechanism=SCRAM-SHA-512&client.id=url"
    )
    config = Settings(url, "other", 30, None, {"client.id": "argument"}).client(dict)
    expected = {
        "bootstrap.servers": "127.0.0.1:1,[::1]:2",
        "security.protocol": "SASL_SSL",
        "sasl.mechanism": "SCRAM-SHA-512",
        "sasl.username": "ada",
        "sasl.password": "p@ss",
        "client.id": "url",
    }
    assert expected.items() <= config.items()


@pytest.mark.parametrize(
    ("url", "topics"), [(URL, ["a"]), *((f"{URL}?retry_tiers_ms=5", t) for t in ([], "a", ["a b"]))]
)
def test_a_reinjector_needs_tiers_and_topics(url, topics):
    with pytest.raises(ConfigurationError):
        RetryReinjector(url, work_topics=topics)


@pytest.mark.parametrize(("protocol", "seconds"), [("classic", 10), ("consumer", 45)])
def test_a_newcomer_allows_for_the_session_of_its_group_protocol(protocol, seconds):
    settings = Settings(f"{URL}?group.protocol={protocol}", "g", 30, None, {})
    assert settings.session_timeout == seconds
