import redis

from babelqueue.testing.contract.rig import envelope


def test_a_stranded_reservation_is_listed_and_then_requeued(cli, redis_url, queue):
    line = "stranded", "--url", redis_url, "--queue", queue, "--watch", "0"
    with redis.Redis.from_url(redis_url) as server:
        server.rpush(f"{queue}:processing", body := envelope())
        assert len(cli.json(*line)) == 1
        assert server.llen(queue) == 0
        assert cli.json(*line, "--requeue", "--yes") == {"queue": queue, "messages": 1}
        assert (server.lrange(queue, 0, -1), server.llen(f"{queue}:processing")) == ([body], 0)
