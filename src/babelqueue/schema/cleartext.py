"""Keeps what an app encrypts out of everything that is stored or logged on its behalf."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, Protocol
from weakref import WeakValueDictionary

from babelqueue.envelope.reading import Envelope, identity, read
from babelqueue.exceptions import (
    InvalidPayloadError,
    PayloadMismatchError,
    Reject,
    Retry,
    WithheldError,
)
from babelqueue.worker.routes import Call, Postpone, current_call


class Guard(Protocol):
    def require_encrypted(self, urn: str, data: dict[str, Any]) -> bool:
        """Raise if a marked field is in the clear. False if `urn` has no marks."""

    def decrypt(self, ciphertext: str) -> bytes: ...


guards: WeakValueDictionary[int, Guard] = WeakValueDictionary()
"""Every `EncryptedFields` in this process. An outbox belongs to no app, so it asks them all."""


def refuse_cleartext(body: bytes) -> None:
    """Raise unless one of the guards that mark the body's URN finds it encrypted."""
    if not guards:
        return
    found = read(body)
    members = found.as_dict() if isinstance(found, Envelope) else found.members or {}
    if not isinstance(data := members.get("data"), dict):
        return
    refusal = None
    for reference in guards.valuerefs():
        try:
            if (guard := reference()) and guard.require_encrypted(identity(members), data):
                return
        except InvalidPayloadError as error:
            refusal = error  # Another may have the key.
    if refusal:
        raise refusal


def safe_key(key: str) -> str:
    """What to store for a key that a handler made, which may have come from a decrypted field."""
    call = current_call.get()
    return digest(key) if call and call.plaintexts is not None else key


def digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def safe_error(error: BaseException, call: Call | None) -> BaseException:
    """An error with the same frames and the same fate, whose text is safe to store and log."""
    if not (call and call.plaintexts) or isinstance(error, PayloadMismatchError | Postpone):
        return error
    text = f"{type(error).__name__}, whose text is withheld because it may quote personal data"
    if type(error) in (Retry, Reject) and not _quotes(str(error), call.plaintexts):
        text = str(error)
    stand_in: BaseException = WithheldError(text)
    if isinstance(error, (Reject, call.route.permanent)):
        stand_in = Reject(text)
    elif isinstance(error, Retry):
        stand_in = Retry(text, after=error.after)
    return stand_in.with_traceback(error.__traceback__)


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
