"""What each process did, one line at a time. Nothing is buffered, so a SIGKILL hides nothing."""

import os
from pathlib import Path

import msgspec
from msgspec import Struct


class Entry(Struct, array_like=True, tag=True, gc=False):
    at: float


class Sent(Entry):
    """Written before a publish. `send` names the call, and is its messages' trace id."""

    process: str
    send: str
    numbers: list[int]


class Confirmed(Entry):
    """Written after a publish, with the messages that the broker accepted."""

    send: str
    numbers: list[int]


class Ran(Entry):
    process: str
    send: str
    number: int
    attempts: int
    failed: bool
    intact: bool
    isolated: bool = False
    """Whether it was suspected of killing workers, and its worker held nothing else."""


class LedgerWriter:
    def __init__(self, directory, name):
        self.process = f"{name}.{os.getpid()}"
        path = Path(directory, f"{self.process}.ledger")
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def write(self, entry):
        os.write(self._file, msgspec.json.encode(entry) + b"\n")


class Ledger:
    decoder = msgspec.json.Decoder(Sent | Confirmed | Ran)

    def __init__(self, directory, process="*"):
        self.sent = {}
        self.confirmed = {}
        self.runs = []
        self.accepted = set()
        self.handled = set()
        self._directory = Path(directory)
        self._pattern = f"{process}.*.ledger"
        self._positions = {}

    def catch_up(self):
        """Read what is new, and say whether there was any."""
        entries = [
            entry for path in self._directory.glob(self._pattern) for entry in self._read(path)
        ]
        for entry in entries:
            self.add(entry)
        return bool(entries)

    def add(self, entry):
        match entry:
            case Ran():
                self.runs.append(entry)
                if not entry.failed:
                    self.handled.add(entry.number)
            case Sent():
                self.sent[entry.send] = entry
            case Confirmed():
                self.confirmed[entry.send] = entry
                self.accepted.update(entry.numbers)

    def progress(self):
        return len(self.accepted), len(self.handled)

    def _read(self, path):
        with path.open("rb") as file:
            start = file.seek(self._positions.get(path, 0))
            whole_lines, newline, _ = file.read().rpartition(b"\n")
        self._positions[path] = start + len(whole_lines + newline)
        return self.decoder.decode_lines(whole_lines)
