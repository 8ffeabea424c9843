"""A Redis database as JSON, without its expiry times. Bytes are written as Latin-1."""

import json

import redis


def _client(url):
    return redis.Redis.from_url(url, encoding="latin-1", decode_responses=True)


def dump(url, path):
    with _client(url) as client:
        readers = {
            "string": client.get,
            "list": lambda key: client.lrange(key, 0, -1),
            "hash": client.hgetall,
            "set": lambda key: sorted(client.smembers(key)),
            "zset": lambda key: dict(client.zrange(key, 0, -1, withscores=True)),
        }
        kinds = {key: client.type(key) for key in sorted(client.keys())}
        keys = {key: [kind, readers[kind](key)] for key, kind in kinds.items()}
    path.write_text(json.dumps(keys, indent=1) + "\n")


def restore(url, path):
    with _client(url) as client:
        writers = {
            "string": client.set,
            "list": lambda key, value: client.rpush(key, *value),
            "hash": lambda key, value: client.hset(key, mapping=value),
            "set": lambda key, value: client.sadd(key, *value),
            "zset": client.zadd,
        }
        for key, (kind, value) in json.loads(path.read_text()).items():
            writers[kind](_as_bytes(key), _as_bytes(value))


def _as_bytes(value):
    """Older versions of redis-py write UTF-8, whatever their `encoding`."""
    if isinstance(value, dict):
        return {_as_bytes(name): _as_bytes(each) for name, each in value.items()}
    if isinstance(value, list):
        return [*map(_as_bytes, value)]
    return value.encode("latin-1") if isinstance(value, str) else value
