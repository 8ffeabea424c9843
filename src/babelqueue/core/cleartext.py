"""Keeps decrypted fields out of what is stored or logged on a handler's behalf."""

import json
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from babelqueue.core.context import Call, Postpone, Skip, current_call
from babelqueue.exceptions import (
    HandlerTimeoutError,
    PayloadMismatchError,
    Reject,
    Retry,
    Snooze,
    WithheldError,
)


def safe_key(key: str) -> str:
    """What to store for a key that a handler made, which may have come from a decrypted field."""
    call = current_call.get()
    return digest(key) if call and call.plaintexts is not None else key


def digest(key: str) -> str:
    import hashlib  # Loading OpenSSL takes milliseconds, and few programs get here.

    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def safe_error(error: BaseException, call: Call | None) -> BaseException:
    """An error with the same frames and the same fate, whose text is safe to store and log."""
    if not (call and call.plaintexts) or isinstance(error, PayloadMismatchError | Postpone | Skip):
        return error
    cause = error.__cause__
    if isinstance(error, HandlerTimeoutError) and cause and not isinstance(cause, Exception):
        # The cancellation shows where the handler waited, but is chained to what it interrupted.
        cause.__cause__ = cause.__context__ = error.__context__ = None
        return error
    text = f"{type(error).__name__}, whose text is withheld because it may quote personal data"
    if type(error) in (Retry, Reject, Snooze) and not _quotes(str(error), call.plaintexts):
        text = str(error)
    stand_in: BaseException = WithheldError(text)
    if isinstance(error, Snooze):
        stand_in = Snooze(error.delay, text)
    elif isinstance(error, (Reject, call.route.permanent)):
        stand_in = Reject(text)
    elif isinstance(error, Retry):
        stand_in = Retry(text, after=error.after)
    return stand_in.with_traceback(error.__traceback__)


@contextmanager
def logging_errors(log: logging.Logger, text: str, *values: object) -> Iterator[None]:
    """Log and swallow what the block raises.

    The error that a handler is dealing with may quote decrypted fields, so it is left out.
    """
    handlers_error = sys.exception()
    try:
        yield
    except (Exception, SystemExit) as error:
        chain: list[BaseException] = [error]
        for each in chain:
            for link in ("__cause__", "__context__"):
                if (linked := getattr(each, link)) is handlers_error is not None:
                    BaseException.__setattr__(each, link, None)
                elif linked is not None and not any(linked is seen for seen in chain):
                    chain.append(linked)
            chain += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        log.exception(text, *values)


def _quotes(text: str, plaintexts: Mapping[str, bytes]) -> bool:
    text = text.casefold()
    values = [json.loads(plaintext) for plaintext in plaintexts.values()]
    while values:
        value = values.pop()
        if isinstance(value, dict | list):
            values += [*value, *value.values()] if isinstance(value, dict) else value
            continue
        forms = (str(value), repr(value).strip("'\""), json.dumps(value).strip('"'))
        if any(form and form.casefold() in text for form in forms):
            return True
    return False
