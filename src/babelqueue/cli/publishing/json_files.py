"""Splits a file of JSON values into their texts, holding little more than one at a time."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator

from babelqueue.core.batching import BATCH_BYTES
from babelqueue.core.features import MAX_MESSAGE_BYTES
from babelqueue.envelope.members import JSON_SPACE
from babelqueue.envelope.rules import MAX_DEPTH
from babelqueue.exceptions import InvalidPayloadError
from babelqueue.publishing.bulk import BATCH_ITEMS

_READ_BYTES = BATCH_BYTES
_SPACE = re.compile(f"[{JSON_SPACE}]*")
_OPEN_ENDED = re.compile(r"\{[ \t]*\n")
_scan = json.JSONDecoder(parse_int=len).raw_decode

Record = tuple[int, str]
"""A line number and a text, in which bytes that are not UTF-8 appear as surrogate escapes."""


class BadLineError(InvalidPayloadError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")
        self.line = line
        self.problem = problem


def in_batches(file: io.BufferedIOBase, take: Callable[[list[Record]], None]) -> int:
    """Passes the records to `take`, and counts them. A batch also ends before each read."""
    batch: list[Record] = []
    total = 0

    def flush() -> None:
        nonlocal batch, total
        ready, batch, total = batch, [], total + len(batch)
        if ready:
            take(ready)

    try:
        for record in Records(file, before_waiting=flush):
            batch.append(record)
            if len(batch) == BATCH_ITEMS:
                flush()
    except BadLineError:
        flush()
        raise
    flush()
    return total


class Records:
    """JSON Lines, one JSON array, or indented objects one after another, as jq prints them."""

    def __init__(
        self, file: io.BufferedIOBase, before_waiting: Callable[[], None] = lambda: None
    ) -> None:
        self._file = file
        self._before_waiting = before_waiting
        utf8 = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape")
        self._decoder = io.IncrementalNewlineDecoder(utf8, translate=True)
        self._text = ""
        self._at = 0
        self._line = 1

    def __iter__(self) -> Iterator[Record]:
        if self._peek() == "[":
            yield from self._array()
        while self._peek():
            end = self._line_end()
            if self._text[self._at : end].rstrip(JSON_SPACE) == "{":
                yield self._value()
                continue
            # Every whole line at once, up to one that may open an indented object.
            opening = _OPEN_ENDED.search(self._text, end)
            stop = opening.start() if opening else None
            first, lines = self._take(max(end, self._text.rfind("\n", end, stop)))
            for number, line in enumerate(lines.split("\n"), first):
                if text := line.strip(JSON_SPACE):
                    yield number, text

    def _array(self) -> Iterator[Record]:
        self._at += 1
        is_first = True
        while (mark := self._peek()) != "]":
            if not is_first:
                if mark != ",":
                    raise BadLineError(self._line, "the array needs a comma or a ] here")
                self._at += 1
                self._peek()
            yield self._value()
            is_first = False
        self._at += 1
        if self._peek():
            raise BadLineError(self._line, "there is more after the array; use one, or JSON Lines")

    def _value(self) -> Record:
        while True:
            try:
                return self._take(_scan(self._text, self._at)[1])
            except RecursionError:
                raise BadLineError(self._line, f"it nests deeper than {MAX_DEPTH} levels") from None
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so reading more cannot fix an error on a whole line.
                line = self._line + self._text.count("\n", self._at, error.pos)
                if self._text.find("\n", error.pos) >= 0 or not self._read():
                    raise BadLineError(line, f"it is not JSON ({error.msg})") from None

    def _line_end(self) -> int:
        while (end := self._text.find("\n", self._at)) < 0:
            if not self._read():
                return len(self._text)
        return end

    def _peek(self) -> str:
        """The next character that is not space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._line += space[0].count("\n")
            self._at = space.end()
            if self._at < len(self._text) or not self._read():
                return self._text[self._at : self._at + 1]

    def _take(self, end: int) -> Record:
        line, text = self._line, self._text[self._at : end]
        self._line, self._at = line + text.count("\n"), end
        return line, text

    def _read(self) -> bool:
        if len(self._text) - self._at > MAX_MESSAGE_BYTES:
            raise BadLineError(self._line, f"it does not end within {MAX_MESSAGE_BYTES:,} bytes")
        self._before_waiting()
        data = self._file.read1(_READ_BYTES)
        more = self._decoder.decode(data, final=not data)
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(data or more)
