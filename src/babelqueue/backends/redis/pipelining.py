"""Sends many commands to a cluster, with one round trip for each node."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import redis
from redis.exceptions import NoScriptError

from babelqueue.backends.redis.connections import Argument
from babelqueue.backends.redis.routing import RoutedConnection, _did_not_run

Command = tuple[Argument, ...]


def call_many(
    connection: RoutedConnection,
    commands: Sequence[tuple[str, Command]],
    call_alone: Callable[[Command], Any],
) -> list[Any]:
    """The reply to each command, which is given with one of its keys. Each runs at most once.

    `call_alone` is given those that did not run, because a slot has moved or a script is not
    loaded, so commands may run out of order.
    """
    by_node = defaultdict(list)
    replies: dict[int, Any] = {}
    try:
        for position, (key, _) in enumerate(commands):
            by_node[connection._directory.find(key)].append(position)
        for positions in by_node.values():
            node = connection._reach(commands[positions[0]][0])
            received = node.pipeline([commands[position][1] for position in positions])
            replies.update(zip(positions, received, strict=True))
    except redis.RedisError as error:
        connection._learn_from(error)
        if not _did_not_run(error):
            raise
    for position, (_, command) in enumerate(commands):
        if isinstance(reply := replies.get(position), redis.RedisError):
            connection._learn_from(reply)
            if not (isinstance(reply, NoScriptError) or _did_not_run(reply)):
                raise reply
            del replies[position]
        if position not in replies:
            replies[position] = call_alone(command)
    return [replies[position] for position in range(len(commands))]
