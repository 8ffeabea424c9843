"""Draws terminal.svg from a real run: `python docs/images/make_terminal.py`."""

import logging
import os
import pty
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from subprocess import Popen

from rich.console import Console
from rich.text import Text

from babelqueue import BabelQueue

WIDTH = 100
COMMANDS = [
    "stats",
    "health",
    "dead summary --queue orders",
    "dead redrive --queue orders --error timeout",
]


def have_a_bad_night() -> None:
    def charge(order):
        if order["id"] % 9 == 0:
            raise TimeoutError(f"the bank did not answer for order {order['id']}")
        if order["id"] % 100 == 1:
            return order["currency"]
        return None

    logging.disable()
    with BabelQueue("sqlite://", queue="orders", retry_backoff=0) as app:
        app.register("urn:shop:orders:charge", charge)
        app.publish_many("urn:shop:orders:charge", ({"id": n} for n in range(400)))
        app.transport.publish("orders", "<html>502 Bad Gateway</html>")
        app.run(burst=True)
        app.publish_many("urn:shop:orders:charge", ({"id": n} for n in range(400, 1_650)))
        app.publish_many("urn:shop:mail:send", [{}] * 12, queue="emails")
        app.publish_many("urn:shop:mail:remind", [{}] * 340, queue="emails", delay=3600)


def in_a_terminal(command: str) -> str:
    screen, terminal = pty.openpty()
    settings = {"COLUMNS": str(WIDTH), "TERM": "xterm-256color", "BABELQUEUE_CONFIG": os.devnull}
    arguments = [sys.executable, "-m", "babelqueue", *command.split()]
    shown = b""
    # Linux reports the end of a terminal's output as an error.
    with Popen(arguments, stdout=terminal, env=settings), suppress(OSError):
        os.close(terminal)
        while chunk := os.read(screen, 65_536):
            shown += chunk
    os.close(screen)
    return shown.decode().replace("\r\n", "\n").rstrip()


def main() -> None:
    picture = Path(__file__).resolve().with_name("terminal.svg")
    console = Console(record=True, width=WIDTH)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        have_a_bad_night()
        for at, command in enumerate(COMMANDS):
            prompt = "\n$ " if at else "$ "
            console.print(Text.assemble((prompt, "green"), (f"babelqueue {command}", "bold")))
            console.print(Text.from_ansi(in_a_terminal(command)))
    console.save_svg(str(picture), title="babelqueue")


if __name__ == "__main__":
    main()
