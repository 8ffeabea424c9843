"""The HTTP port: /live, /ready and /metrics."""

import socket
import threading
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

import click

from babelqueue.cli.runner.status_reports import Report

Reports = Mapping[int, Report]
"""By process number."""


def serve(host: str, port: int, reports: Callable[[], Reports]) -> int:
    """Answer from a daemon thread, and return the port."""

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, body = _answer(self.path.partition("?")[0], reports())
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Probes would drown the worker's own log."""

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise click.ClickException(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --http-port"
        ) from None
    threading.Thread(target=server.serve_forever, name="babelqueue-http", daemon=True).start()
    return server.server_address[1]


def _answer(path: str, reports: Reports) -> tuple[int, bytes]:
    match path:
        case "/live":
            live = all(report.live for report in reports.values())
            return (200, b"live\n") if live else (503, b"the consumer of a queue is stuck\n")
        case "/ready":
            ready = any(report.ready for report in reports.values())
            return (200, b"ready\n") if ready else (503, b"not consuming\n")
        case "/metrics":
            metrics = {n: each.metrics for n, each in reports.items() if each.metrics is not None}
            if not metrics:
                return 503, b"no process has metrics yet; they need the extra [metrics]\n"
            from babelqueue.cli.runner.metrics import exposition

            return 200, exposition(metrics)
    return 404, b"try /live, /ready or /metrics\n"
