"""Connections are tested through the transport, with its fixtures."""

from tests.transports.redis.conftest import clock, connect, laravel, private  # noqa: F401
