"""From a URL to pika's connection parameters."""

import ssl
from urllib.parse import unquote, urlencode, urlsplit

import pika

from babelqueue.core.urls import UrlOptions
from babelqueue.exceptions import ConfigurationError

_PIKA_OPTIONS = (
    "blocked_connection_timeout",
    "channel_max",
    "client_properties",
    "connection_attempts",
    "frame_max",
    "heartbeat",
    "locale",
    "max_inbound_message_body_size",
    "retry_delay",
    "socket_timeout",
    "ssl_options",
    "stack_timeout",
    "tcp_options",
)
# RabbitMQ's own ceiling. With a lower one, a larger message would break every connection it met.
_DEFAULTS = {"max_inbound_message_body_size": str(512 * 2**20)}


def parameters_of(url: str) -> pika.URLParameters:
    query = UrlOptions(url)
    if not query.base.startswith(("amqp://", "amqps://")):
        raise ConfigurationError("the RabbitMQ URL must start with amqp:// or amqps://")
    _parse(query.base, "the RabbitMQ URL is malformed; percent-encode its password and vhost")
    given = {name: query.take(name, str, "") for name in _PIKA_OPTIONS if name in query.remaining}
    query.refuse_the_rest(", ".join(_PIKA_OPTIONS))
    for name, value in given.items():
        complaint = f"URL option {name!r} has a value that pika does not accept"
        _parse(f"{query.base}?{urlencode({name: value})}", complaint)
    parameters = pika.URLParameters(f"{query.base}?{urlencode(_DEFAULTS | given)}")
    if (path := urlsplit(query.base).path).startswith("//"):
        # Celery's spelling of the vhost "/", which pika reads as an empty name.
        parameters.virtual_host = unquote(path[1:])
    if parameters.ssl_options:
        # Given a private CA, pika would not check the server's name.
        context = parameters.ssl_options.context
        context.verify_mode = ssl.CERT_REQUIRED
        context.check_hostname = True
    return parameters


def _parse(url: str, complaint: str) -> None:
    try:
        pika.URLParameters(url)
    except Exception:  # Of many kinds, and their texts may quote a password.
        raise ConfigurationError(complaint) from None
