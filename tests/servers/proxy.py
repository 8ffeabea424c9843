"""A loopback TCP proxy in front of a test server, for breaking connections."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from tests.servers.base import LOOPBACK


class Proxy:
    """Clients use `url` in place of the server's."""

    def __init__(self, server_url):
        parts = urlsplit(server_url)
        self._server = (parts.hostname, parts.port)
        self._listener = socket.create_server((LOOPBACK, 0))
        user, at, _ = parts.netloc.rpartition("@")
        port = self._listener.getsockname()[1]
        self.url = parts._replace(netloc=f"{user}{at}{LOOPBACK}:{port}").geturl()
        self._lock = threading.Lock()
        self._sockets = []
        self._forwarding = set()
        self._silenced = set()
        self._is_silent = False
        threading.Thread(target=self._accept, daemon=True).start()

    def connections(self):
        """How many it has made to the server that are still open."""
        return len(self._forwarding) // 2

    def cut(self):
        """Close every connection. New ones work."""
        with self._lock:
            sockets, self._sockets = self._sockets, []
        for each in sockets:
            _hang_up(each)
            each.close()

    def silence(self):
        """Connections stay open and swallow everything, as do new ones until `restore`."""
        with self._lock:
            self._is_silent = True
            self._silenced.update(self._sockets)

    def restore(self):
        """New connections work again. Silenced ones stay silent, as after a firewall forgets."""
        self._is_silent = False

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        _hang_up(self._listener)
        self._listener.close()
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                self._link(self._listener.accept()[0])

    def _link(self, client):
        try:
            server = socket.create_connection(self._server)
        except OSError:
            client.close()
            return
        with self._lock:
            self._sockets += [client, server]
            self._forwarding.update([client, server])
            if self._is_silent:
                self._silenced.update([client, server])
        for pair in ([client, server], [server, client]):
            threading.Thread(target=self._forward, args=pair, daemon=True).start()

    def _forward(self, source, target):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**16):
                if source not in self._silenced:
                    target.sendall(data)
        self._forwarding.discard(source)
        if source not in self._silenced:
            _hang_up(target)


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
