"""The same pages and actions on every broker."""

import pytest

from babelqueue import BabelQueue
from babelqueue.admin.reading import Cost, cost_of_looking
from babelqueue.testing.contract.rig import LONG_LEASE
from babelqueue.web import Access
from tests.contract.brokers import BROKERS
from tests.support import wait_until
from tests.web.support import URN, add_dead


@pytest.fixture(params=["redis", "postgres", "rabbitmq", "kafka", "sqs"])
def app(request, server_url, queue):
    kind = BROKERS[request.param]
    broker = kind(server_url(kind.server))
    broker.create_queue(queue)
    with BabelQueue(broker.url(LONG_LEASE), queue=queue) as app:
        yield app


def test_a_costly_look_waits_to_be_asked_and_a_redrive_works(mount, app, queue, monkeypatch):
    client, cost = mount(queues=[queue]), cost_of_looking(app, "ready")
    message_id = app.publish(URN, {})
    add_dead(app, "card #N expired", 2)
    wait_until(lambda: app.stats().dead == 2)
    listings = f"queue?name={queue}", "failures"
    with monkeypatch.context() as patch:
        patch.setattr(type(app.transport.admin), "scan", None)
        for address in ("", "workers", "schedules", "batches", *listings):
            page = client.get(address)
            assert page.status == 200
            assert ("Look now" in page.text) == (address in listings and cost is not Cost.FREE)
    ready, dead = map(client.get if cost is Cost.FREE else client.post, listings)
    assert message_id in ready.text and "2 dead letters" in dead.text
    reader = mount(authorize=lambda request: Access("bob", read_only=True), queues=[queue])
    is_harmless = cost in (Cost.FREE, Cost.SLOW)
    assert reader.post(f"queue?name={queue}&state=expired").status == (200 if is_harmless else 403)
    assert "Redrove 2 dead letters." in client.confirm(client.act("redrive?all=1")).text
