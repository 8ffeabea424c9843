import pytest
import redis

from babelqueue.core.batching import BATCH_BYTES
from babelqueue.exceptions import TransportError
from babelqueue.transports.registry import transport_for
from tests.transports.redis.tools import bodies, send


def test_a_removal_never_hits_another_message_when_the_list_has_shifted(server_url, queue):
    url = server_url("redis")
    with redis.from_url(url) as client, transport_for(url) as transport:
        client.rpush(queue, "a", "b", "c")
        with transport.admin.scan(queue) as scan:
            first, second, _ = next(iter(scan))
            client.lpop(queue)
            with pytest.raises(TransportError, match="another program"):
                scan.remove([first, second])
        assert client.lrange(queue, 0, -1) == [b"c"]


def test_laravels_tokens_follow_removals_and_purges(server_url, queue):
    url, tokens = server_url("redis"), f"queues:{queue}:notify"
    with redis.from_url(url) as client, transport_for(f"{url}?laravel=1") as transport:
        for body in "abc":
            transport.publish(queue, body)
        with transport.admin.scan(queue) as scan:
            scan.remove(next(iter(scan))[1:2])
        assert client.llen(tokens) == 2
        transport.publish_delayed(queue, "d", 60)
        assert transport.admin.purge(queue) == 3
        assert client.keys(f"queues:{queue}*") == []


def test_a_batch_stays_small_when_large_messages_follow_small_ones(transport, queue):
    values = [b"x"] * 2000 + [b"y" * (BATCH_BYTES // 2)] * 20
    send(transport, queue, *values)
    with transport.admin.scan(queue) as scan:
        batches = [bodies(batch) for batch in scan]
    assert max(sum(map(len, batch)) for batch in batches) < 2 * BATCH_BYTES
    assert [body for batch in batches for body in batch] == values
