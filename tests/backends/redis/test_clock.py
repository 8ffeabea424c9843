"""Hosts whose clocks are not Redis's."""

import time

import pytest

from babelqueue.redis_transport import RedisTransport
from babelqueue.transports.admin import Counts
from tests.transports.redis.tools import acks, bodies, job, send


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_leases_and_delays_hold_between_hosts_whose_clocks_differ(
    redis_url, laravel, queue, monkeypatch, skew
):
    true_time = time.time
    with RedisTransport(redis_url, laravel_compat=laravel) as transport:
        consumer, held = transport.open(queue), []
        # Each turn is another host's, or this one's after its clock has jumped.
        for number, error in enumerate([0, skew, 0]):
            monkeypatch.setattr(time, "time", lambda error=error: true_time() + error)
            send(transport, queue, job(-1), delay=600)
            send(transport, queue, job(number))
            held += consumer.reserve(9, 0)
            assert consumer.renew(held) == []
        assert bodies(held) == [job(0), job(1), job(2)]
        assert transport.admin.count(queue) == Counts(0, 3, 3)
        assert consumer.settle(acks(held)) == []
