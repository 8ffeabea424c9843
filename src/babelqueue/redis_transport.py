"""The Redis transport, for Redis and Valkey URLs. It needs the extra `[redis]`."""

from babelqueue.transports.redis import RedisTransport

__all__ = ["RedisTransport"]
