"""Turns what `publish` was given into messages, and sends a file of them."""

import io
from collections.abc import Callable, Iterable, Iterator

import click

from babelqueue import BabelQueue
from babelqueue.cli import output
from babelqueue.cli.bodies import readable
from babelqueue.cli.files import BadLineError, Record, Records
from babelqueue.cli.payloads import parse_payload
from babelqueue.envelope.summary import summary_of
from babelqueue.envelope.text import to_bytes
from babelqueue.exceptions import InvalidPayloadError, PublishError, TransportError, seconds
from babelqueue.publishing.options import PublishOptions, key_bytes, placement_of
from babelqueue.publishing.publisher import Publication
from babelqueue.publishing.stream import BATCH_ITEMS
from babelqueue.transports.base import Transport, check_headers
from babelqueue.transports.messages import Outgoing

Maker = Callable[[str], Outgoing]
"""From a JSON text to a message that the broker can carry."""


def from_payloads(app: BabelQueue, urn: str, options: PublishOptions) -> Maker:
    publication = Publication(app.publisher, urn, app.queue, options)
    return lambda text: publication.messages(parse_payload(text))[0]


def from_envelopes(app: BabelQueue, options: PublishOptions) -> Maker:
    headers, key = check_headers(options.get("headers") or {}), options.get("key")
    delay, placement = seconds("delay", options.get("delay") or 0), placement_of(options, None)

    def make(text: str) -> Outgoing:
        body = to_bytes(text)
        summary, ordering = summary_of(readable(body)), None if key is None else key_bytes(key)
        message = Outgoing(app.queue, body, summary, headers, ordering, delay, placement)
        app.transport.check(message)
        return message

    return make


def send_file(transport: Transport, make: Maker, file: io.BufferedIOBase) -> int:
    """What can be read twice is checked first. Returns how many were sent."""
    total = _check(make, file) if file.seekable() else None
    with output.progress("Publishing", total) as advance:
        sender = _Sender(transport, advance)
        try:
            sender.send_all(make, file)
        except BadLineError as error:
            raise InvalidPayloadError(f"{error}; {sender.account()}") from None
        except PublishError as error:
            raise PublishError(f"{error}; {sender.account(in_doubt=True)}") from None
        except TransportError as error:
            raise TransportError(f"{error}; {sender.account()}") from None
        except KeyboardInterrupt:
            raise click.ClickException(f"interrupted; {sender.account(in_doubt=True)}") from None
    return sender.sent


def _check(make: Maker, file: io.BufferedIOBase) -> int:
    start, total = file.tell(), 0
    with output.progress("Checking") as advance:
        try:
            for total, _ in enumerate(_messages(make, Records(file)), 1):
                if total % BATCH_ITEMS == 0:
                    advance(BATCH_ITEMS)
        except BadLineError as error:
            raise InvalidPayloadError(f"{error}; nothing was sent") from None
    file.seek(start)
    return total


def _messages(make: Maker, records: Iterable[Record]) -> Iterator[Outgoing]:
    for line, text in records:
        try:
            yield make(text)
        except InvalidPayloadError as error:
            raise BadLineError(line, str(error)) from None


class _Sender:
    def __init__(self, transport: Transport, advance: Callable[[int], None]) -> None:
        self._transport = transport
        self._advance = advance
        self._batch: list[Outgoing] = []
        self.sent = 0

    def send_all(self, make: Maker, file: io.BufferedIOBase) -> None:
        try:
            # A slow pipe's messages go as they come, and do not wait for a full batch.
            for message in _messages(make, Records(file, before_waiting=self._flush)):
                self._batch.append(message)
                if len(self._batch) == BATCH_ITEMS:
                    self._flush()
        except BadLineError:
            self._flush()
            raise
        self._flush()

    def account(self, in_doubt: bool = False) -> str:
        doubt = f", and some of the next {len(self._batch):,} may have been"
        return f"{self.sent:,} sent{doubt if in_doubt and self._batch else ''}"

    def _flush(self) -> None:
        if self._batch:
            self._transport.send(self._batch)
            self.sent += len(self._batch)
            self._advance(len(self._batch))
            self._batch = []
