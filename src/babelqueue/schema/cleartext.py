"""Lets stores that belong to no app find the apps that encrypt fields."""

from typing import Any, Protocol
from weakref import WeakValueDictionary

from babelqueue.envelope.reading import Envelope, identity, read
from babelqueue.exceptions import (
    InvalidPayloadError,
)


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
            refusal = error  # Another guard may have the key.
    if refusal:
        raise refusal
