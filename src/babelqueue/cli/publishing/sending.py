"""Turns what `publish` was given into messages, and sends a file of them."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress

import click

from babelqueue import BabelQueue
from babelqueue.cli import output
from babelqueue.cli.publishing.json_files import BadLineError, Record, in_batches
from babelqueue.cli.publishing.json_payloads import parse_payload
from babelqueue.core.messages import Outgoing
from babelqueue.core.validation import check_headers
from babelqueue.envelope.reading import Envelope, Poison, read
from babelqueue.envelope.rules import SCHEMA_VERSION
from babelqueue.envelope.summary import summary_of
from babelqueue.envelope.text import to_bytes
from babelqueue.exceptions import InvalidPayloadError, PublishError, TransportError, seconds
from babelqueue.publishing.options import PublishOptions, enqueue_options, job_options, key_bytes
from babelqueue.publishing.publisher import Publication, Publisher


class MessageBuilder(ABC):
    """Makes a message that the broker can carry from a JSON text."""

    @abstractmethod
    def make(self, text: str) -> Outgoing: ...

    def each(self, records: Iterable[Record]) -> Iterator[Outgoing]:
        for line, text in records:
            try:
                yield self.make(text)
            except InvalidPayloadError as error:
                raise BadLineError(line, str(error)) from None

    def check(self, records: list[Record]) -> None:
        list(self.each(records))


class FromPayloads(MessageBuilder):
    def __init__(self, app: BabelQueue, urn: str, options: PublishOptions) -> None:
        self._messages = Publication(app.publisher, urn, options).messages

    def make(self, text: str) -> Outgoing:
        return self._messages(parse_payload(text))[0]

    def check(self, records: list[Record]) -> None:
        # If all the payloads fit in one message, each fits alone, so only one envelope is built.
        with suppress(InvalidPayloadError):
            self._messages({"all": [parse_payload(text) for _, text in records]})
            return
        super().check(records)


class FromEnvelopes(MessageBuilder):
    def __init__(self, app: BabelQueue, options: PublishOptions) -> None:
        key = options.get("key")
        self._app = app
        self._options = (
            check_headers(options.get("headers") or {}),
            None if key is None else key_bytes(key),
            seconds("delay", options.get("delay") or 0),
            enqueue_options(options, None),
            job_options(options),
        )
        if options.get("track"):
            app.features.require("--track")

    def make(self, text: str) -> Outgoing:
        body = to_bytes(text)
        message = Outgoing(self._app.queue, body, summary_of(_valid_envelope(body)), *self._options)
        self._app.transport.check(message)
        return message


def send_file(publisher: Publisher, builder: MessageBuilder, file: io.BufferedIOBase) -> int:
    """A seekable file is checked whole before any of it is sent. Returns how many were sent."""
    total = _check(builder, file) if file.seekable() else None
    sent = in_doubt = 0

    def send(records: list[Record]) -> None:
        nonlocal sent, in_doubt
        batch: list[Outgoing] = []
        try:
            batch.extend(builder.each(records))
        finally:  # those before a bad line go too, so that the sender can resume there
            if in_doubt := len(batch):
                publisher.send_now(batch)
            sent, in_doubt = sent + len(batch), 0
        advance(len(batch))

    with output.progress("Publishing", total) as advance:
        try:
            in_batches(file, send)
        except BadLineError as error:
            raise InvalidPayloadError(f"{error}; {sent:,} sent") from None
        except (TransportError, KeyboardInterrupt) as error:
            account = f"{str(error) or 'interrupted'}; {sent:,} sent"
            if in_doubt and isinstance(error, PublishError | KeyboardInterrupt):
                account += f", and some of the next {in_doubt:,} may have been"
            raise click.ClickException(account) from None
    return sent


def _check(builder: MessageBuilder, file: io.BufferedIOBase) -> int:
    def check(records: list[Record]) -> None:
        builder.check(records)
        advance(len(records))

    start = file.tell()
    with output.progress("Checking") as advance:
        try:
            total = in_batches(file, check)
        except BadLineError as error:
            raise InvalidPayloadError(f"{error}; nothing was sent") from None
    file.seek(start)
    return total


def _valid_envelope(body: bytes) -> Envelope:
    """Raises if a worker would treat the body as poison or as an unsupported version."""
    envelope = read(body)
    if isinstance(envelope, Poison):
        raise InvalidPayloadError(envelope.cause)
    if (version := envelope.meta.get("schema_version")) not in (None, SCHEMA_VERSION):
        raise InvalidPayloadError(f"schema version {version} is not supported")
    return envelope
