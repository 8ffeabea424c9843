"""The hosts that a URL names, and connecting to one that answers."""

import re

from babelqueue.core.urls import clean_url
from babelqueue.exceptions import ConfigurationError
from babelqueue.transports.amqp.connections import Connection
from babelqueue.transports.amqp.errors import BrokerError
from babelqueue.transports.amqp.options import parameters_of

_URL = re.compile(r"(?P<start>amqps?://(?:[^/?]*@)?)(?P<hosts>[^/?]*)(?P<rest>.*)")


class Hosts:
    """`amqp://user:password@one:5672,two:5672/vhost` names nodes of one cluster."""

    def __init__(self, url: str) -> None:
        urls = [url]
        if (parts := _URL.fullmatch(clean_url(url))) and "," in parts["hosts"]:
            hosts = [host.strip() for host in parts["hosts"].split(",")]
            if not all(hosts):
                raise ConfigurationError("the RabbitMQ URL has a comma with no host beside it")
            urls = [parts["start"] + host + parts["rest"] for host in hosts]
        self._parameters = [parameters_of(each) for each in urls]
        self._first = 0
        """The host that answered last, so that a silent one costs its timeout only once."""

    def connect(self, *, listens: bool = False) -> Connection:
        first, count = self._first, len(self._parameters)
        errors: dict[int, BrokerError] = {}
        for at in (*range(first, count), *range(first)):
            try:
                connection = Connection(self._parameters[at], listens=listens)
            except BrokerError as error:
                if count == 1:
                    raise
                errors[at] = error
            else:
                self._first = at
                return connection
        reasons = ". ".join(f"Host {at + 1}: {errors[at]}" for at in range(count))
        raise type(errors[first])(f"none of the URL's hosts took a connection. {reasons}")
