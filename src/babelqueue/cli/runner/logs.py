"""A worker's log on standard error, as text or as JSON lines."""

import json
import logging
from datetime import UTC, datetime

from babelqueue.cli.escaping import printable


class _TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s[%(process)d]: %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        # Indented, so that no text can pass for a record of its own.
        return "\n  ".join(map(printable, super().format(record).split("\n")))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        line |= {name: value for name, value in vars(record).items() if name not in _STANDARD}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_CHATTY = {"pika": logging.CRITICAL, "botocore": logging.WARNING}
"""pika logs seven errors for each refused connection, which the worker reports itself."""


def log_to_stderr(log_format: str = "text") -> None:
    """JSON replaces the application's own logging setup. Text is used only if it has none."""
    as_json = log_format == "json"
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else _TextFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=as_json)
    if handler in logging.root.handlers:
        for name, level in _CHATTY.items():
            logging.getLogger(name).setLevel(level)
