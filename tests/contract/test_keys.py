from collections import defaultdict

from babelqueue.core.features import Feature
from babelqueue.testing.contract.rig import needs


@needs(Feature.STRICT_KEY_ORDER)
def test_messages_with_one_key_run_in_order_through_retries_and_dead_letters(stage):
    app = stage.app(concurrency=8, max_attempts=2, retry_backoff=0.01)
    seen = defaultdict(list)

    @app.handler("urn:x")
    def handle(data, meta, envelope):
        seen[data["key"]].append(data["n"])
        if data["n"] == 1 or (data["n"] == 3 and not envelope["attempts"]):
            raise ValueError

    for key in ("a", "b", ""):
        app.publish_many("urn:x", ({"key": key, "n": n} for n in range(5)), key=key)
    app.consume(max_messages=21, timeout=30)
    assert seen == {key: [0, 1, 1, 2, 3, 3, 4] for key in ("a", "b", "")}
