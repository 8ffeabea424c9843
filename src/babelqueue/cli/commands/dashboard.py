"""`babelqueue dashboard`."""

import ipaddress
import os
import secrets
import socket
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import click

from babelqueue.cli import options, output
from babelqueue.cli.connection import connect
from babelqueue.cli.runner.logs import log_to_stderr

TOKEN_VARIABLE = "BABELQUEUE_DASHBOARD_TOKEN"
_SHORTEST_TOKEN = 16


@click.command()
@options.url_option
@options.state_option
@click.option(
    "--queue", "queues", metavar="NAME", multiple=True, help="Show only these. Repeat for several."
)
@options.dead_letter_queue_option
@click.option(
    "--port",
    metavar="N",
    type=click.IntRange(0, 65535),
    default=8765,
    show_default=True,
    help="0 takes any free one.",
)
@click.option("--host", metavar="ADDRESS", default="127.0.0.1", show_default=True)
@click.option(
    "--allow-host",
    "hosts",
    metavar="NAME",
    multiple=True,
    help="Another name by which browsers reach it. Repeat for several.",
)
@click.option("--read-only", is_flag=True, help="Allow no action.")
@click.option("--hide-payloads", is_flag=True, help="Neither show nor search payloads.")
@options.json_option
def dashboard(
    url: str,
    state: str | None,
    dead_letter_queue: str | None,
    port: int,
    host: str,
    hosts: tuple[str, ...],
    as_json: bool,
    **settings: Any,
) -> None:
    """Serve the dashboard until stopped, and print its address.

    The address holds a token, without which nothing is shown. It is new each time, unless
    $BABELQUEUE_DASHBOARD_TOKEN is set.

    \b
    Example:
      babelqueue dashboard --url redis://localhost:6379/0 --port 8765
    """
    from babelqueue.web.standalone import TokenDashboard, serve

    chosen = os.environ.get(TOKEN_VARIABLE, "").strip()
    if chosen and (len(chosen) < _SHORTEST_TOKEN or not chosen.isprintable()):
        raise click.UsageError(f"{TOKEN_VARIABLE} needs {_SHORTEST_TOKEN} printable characters")
    token = chosen or secrets.token_urlsafe(24)
    log_to_stderr("json" if as_json else "text")
    with (
        connect(url, state=state, dead_letter_queue=dead_letter_queue, may_be_down=True) as app,
        _listen(host, port) as listener,
    ):
        bound, port = listener.getsockname()[:2]
        address = ipaddress.ip_address(bound)
        name = f"[{address}]" if address.version == 6 else str(address)
        name = "localhost" if address.is_unspecified else name
        site = TokenDashboard(app, token, port=port, hosts=(name, host, *hosts), **settings)
        if not address.is_loopback:
            output.note("other machines can connect, and the token travels in clear without TLS")
        link = f"http://{name}:{port}/?token={quote(token, safe='')}"
        fields = {"url": link, "port": port, "token": token}
        output.report(as_json, fields, f"The dashboard is at {link}")
        with suppress(KeyboardInterrupt):
            serve(site, listener)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise click.ClickException(
            f"cannot listen on {host} port {port}: {error.strerror}; change --port or --host"
        ) from None
    # Connections inherit this. Without it, each small response would wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
