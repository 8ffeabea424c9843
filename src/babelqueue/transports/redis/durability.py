"""The settings of a Redis server that can lose whole queues."""

from collections.abc import Iterator
from typing import Any

import redis

from babelqueue.backends.redis.connections import DirectConnection


def risks_of(server: DirectConnection) -> Iterator[str]:
    """Hosted Redis often forbids CONFIG, so it is asked only what INFO does not say."""
    lines = (_ask(server, "INFO") or b"").decode(errors="replace").splitlines()
    info = dict(line.split(":", 1) for line in lines if ":" in line)
    if (info.get("aof_enabled") or _config(server, "appendonly")) in ("0", "no"):
        snapshots = _config(server, "save")
        if snapshots == "":
            yield (
                "Redis keeps nothing on disk, so a restart loses every message; set appendonly yes"
            )
        elif snapshots is None:
            yield (
                "Redis has no append-only file and does not say whether it takes snapshots, "
                "so a restart may lose every message; set appendonly yes"
            )
    policy = info.get("maxmemory_policy") or _config(server, "maxmemory-policy") or ""
    if policy.startswith("allkeys-"):
        yield (
            f"Redis may evict whole queues when it is full, as its maxmemory-policy is {policy}; "
            "set it to noeviction"
        )


def _config(server: DirectConnection, name: str) -> str | None:
    reply = _ask(server, "CONFIG", "GET", name)
    # A map in RESP3, and a name followed by its value in RESP2.
    values = list(reply.values()) if isinstance(reply, dict) else (reply or [])[1:]
    return values[0].decode(errors="replace") if values else None


def _ask(server: DirectConnection, *command: str) -> Any:
    """None if the command is forbidden, renamed or unknown."""
    try:
        return server.call(*command)
    except redis.ResponseError:
        return None
