"""Encrypts the fields that a schema marks with `x-gdpr-sensitive`."""

import base64
import json
import os
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, Protocol, runtime_checkable

import msgspec

from babelqueue.core.cleartext import safe_error
from babelqueue.core.context import Call
from babelqueue.core.middleware import Proceed
from babelqueue.core.payloads import path_of
from babelqueue.core.steps import Steps
from babelqueue.envelope import writing
from babelqueue.envelope.values import exact_number
from babelqueue.exceptions import (
    ConfigurationError,
    DecryptError,
    InvalidPayloadError,
    missing_extra,
)
from babelqueue.schema import Schema, SchemaProvider, Schemas, cleartext, sensitive_paths, validate
from babelqueue.schema.sensitive import Marks, marks_of

__all__ = [
    "AesGcmCipher",
    "Cipher",
    "DecryptError",
    "EncryptedFields",
    "protect",
    "sensitive_paths",
    "unprotect",
]

_NONCE_BYTES = 12


@runtime_checkable
class Cipher(Protocol):
    def encrypt(self, plaintext: bytes) -> str: ...

    def decrypt(self, ciphertext: str) -> bytes: ...


class AesGcmCipher:
    """Encrypts with `key`, and decrypts with it or any of `old_keys`. Needs the extra `[gdpr]`."""

    def __init__(self, key: bytes, *old_keys: bytes) -> None:
        try:
            from cryptography.exceptions import InvalidTag
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        except ModuleNotFoundError:
            raise missing_extra("AesGcmCipher", "cryptography", "gdpr") from None
        keys = (key, *old_keys)
        if not all(isinstance(each, bytes) and len(each) in (16, 24, 32) for each in keys):
            raise ConfigurationError("a key must be 16, 24 or 32 bytes, such as os.urandom(32)")
        self._keys = [AESGCM(each) for each in keys]
        self._unreadable = (InvalidTag, ValueError)

    def encrypt(self, plaintext: bytes) -> str:
        nonce = os.urandom(_NONCE_BYTES)
        return base64.b64encode(nonce + self._keys[0].encrypt(nonce, plaintext, None)).decode()

    def decrypt(self, ciphertext: str) -> bytes:
        for key in self._keys:
            try:
                sealed = base64.b64decode(ciphertext, validate=True)
                return key.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)
            except self._unreadable:
                continue
        raise DecryptError("no key fits, or the text was altered or never encrypted")


def protect(data: MutableMapping[str, Any], schema: Schema | None, cipher: Cipher) -> None:
    """Encrypt the marked fields of `data` in place. If it raises, `data` is unchanged."""
    places = _places(data, marks_of(schema))
    for place in places:
        place.value = _json_copy(path_of(place.steps), place.value)
    _encrypt(places, cipher)


def unprotect(data: MutableMapping[str, Any], schema: Schema | None, cipher: Cipher) -> None:
    """Decrypt in place the marked fields that are text. If it raises, `data` is unchanged."""
    _decrypt(_places(data, marks_of(schema)), cipher)


class EncryptedFields(Schemas):
    """Give it to an app as `schemas=`.

    Handlers get checked cleartext. The app refuses to publish a marked field in the clear, and so
    does every outbox in the process.
    """

    def __init__(self, schemas: SchemaProvider | Mapping[str, Schema], cipher: Cipher) -> None:
        if not isinstance(cipher, Cipher):
            raise ConfigurationError("cipher needs encrypt and decrypt, as AesGcmCipher(key) has")
        super().__init__(schemas)
        self.cipher: Cipher = cipher
        for schema in self._known():
            _marks_to_encrypt(schema)
        cleartext.guards[id(self)] = self

    def encrypted(self, urn: str, data: Any) -> dict[str, Any]:
        """A copy of a dict or typed payload to publish, with its marked fields encrypted."""
        schema = self.provider.schema_for(urn)
        if schema is None:
            raise ConfigurationError(f"{urn!r} has no schema to say which fields to encrypt")
        copy: dict[str, Any] = _json_copy("data", writing.as_object(data))
        _encrypt(_places(copy, _marks_to_encrypt(schema)), self.cipher)
        return copy

    def decrypt(self, ciphertext: str) -> bytes:
        return self.cipher.decrypt(ciphertext)

    def require_encrypted(self, urn: str, data: dict[str, Any]) -> bool:
        if marks := self._marks(urn):
            self._unsealed(urn, data, marks)
        return bool(marks)

    def open(self, call: Call, data: dict[str, Any]) -> dict[str, Any]:
        # A copy, so that the envelope and the wrappers around the handler keep the ciphertext.
        clear = dict(data)
        places = _places(clear, self._marks(call.envelope.job), unshare=True)
        plaintexts = _decrypt(places, self.cipher)
        # A marked field that came unencrypted is as personal as the others.
        for place in places:
            if not isinstance(place.value, str):
                plaintexts[repr(place.steps)] = json.dumps(place.value).encode()
        call.plaintexts, call.encrypt = plaintexts, self.cipher.encrypt
        return super().open(call, clear)

    def handling(self, call: Call, data: dict[str, Any], proceed: Proceed) -> Steps:
        try:
            return (yield from super().handling(call, data, proceed))
        except (Exception, SystemExit, BaseExceptionGroup) as error:
            if (stand_in := safe_error(error, call)) is error:
                raise
        except BaseException as interruption:
            # A cancellation must stay itself, but it is chained to whatever it interrupted.
            if call.plaintexts:
                interruption.__cause__ = interruption.__context__ = None
            raise
        try:
            raise stand_in
        finally:  # At the end of a `receive` block, Python chains it to the block's own error.
            stand_in.__context__ = None

    def in_the_clear(self, urn: str, data: dict[str, Any]) -> dict[str, Any]:
        return self._unsealed(urn, data, self._marks(urn))

    def _check_outgoing(self, urn: str, data: dict[str, Any]) -> None:
        validate(self.provider, urn, self.in_the_clear(urn, data))

    def _marks(self, urn: str) -> Marks:
        return _marks_to_encrypt(self.provider.schema_for(urn))

    def _unsealed(self, urn: str, data: dict[str, Any], marks: Marks) -> dict[str, Any]:
        """A decrypted copy of an outgoing payload, in which every marked field must decrypt."""
        clear = dict(data)
        for place in _places(clear, marks, unshare=True):
            if not isinstance(place.value, str):
                raise _in_the_clear(urn, place)
            try:
                place.holder[place.steps[-1]] = _decrypted(place, self.cipher)[1]
            except DecryptError as error:
                raise _in_the_clear(urn, place) from error
        return clear


def _marks_to_encrypt(schema: Schema | None) -> Marks:
    marks = marks_of(schema)
    if not marks and schema and sensitive_paths(schema):
        raise ConfigurationError(
            "x-gdpr-sensitive on a schema's root would encrypt nothing: mark its properties"
        )
    return marks


class _Place(msgspec.Struct, gc=False):
    """A marked field, which is `holder[steps[-1]]`."""

    steps: tuple[str | int, ...]
    holder: Any
    value: Any


_JSON: tuple[type, ...] = (dict, list, str, int, float, type(None), msgspec.Raw, MutableMapping)


def _places(data: Mapping[str, Any], marks: Marks, *, unshare: bool = False) -> list[_Place]:
    """With `unshare`, each dict and list on the way to a field is first replaced by a copy."""
    places = []

    def find(holder: Any, marks: Marks, steps: tuple[str | int, ...]) -> None:
        if not issubclass(type(holder), _JSON):
            raise InvalidPayloadError(
                f"{path_of(steps) or 'data'} is a {type(holder).__name__}, in which no field can "
                "be replaced: use dicts and lists, or EncryptedFields.encrypted"
            )
        for name, inner in marks.items():
            for key in _keys(holder, name):
                if inner is None:
                    places.append(_Place((*steps, key), holder, holder[key]))
                    continue
                if unshare and isinstance(holder[key], (dict, list)):
                    holder[key] = holder[key].copy()
                find(holder[key], inner, (*steps, key))

    if marks:
        find(data, marks, ())
    return places


def _keys(holder: Any, name: str | None) -> Sequence[str | int]:
    if name is None:
        return range(len(holder)) if isinstance(holder, list) else ()
    return (name,) if isinstance(holder, (dict, MutableMapping)) and name in holder else ()


_read_exactly = msgspec.json.Decoder(float_hook=exact_number).decode
# Byte for byte what the published SDK encrypts.
_write_sorted = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


def _json_copy(name: str, value: Any) -> Any:
    """`value` as it would be published, in dicts and lists that nobody else holds."""
    return _read_exactly(writing.serialise({name: value}))[name]


def _plaintext_of(value: Any) -> bytes:
    try:
        return _write_sorted(value).encode()
    except TypeError:  # It holds a number with more digits than a float has.
        return msgspec.json.encode(value, order="sorted")


def _encrypt(places: list[_Place], cipher: Cipher) -> None:
    """Their values must be plain JSON."""
    texts = [cipher.encrypt(_plaintext_of(place.value)) for place in places]
    for place, text in zip(places, texts, strict=True):
        place.holder[place.steps[-1]] = text


def _decrypt(places: list[_Place], cipher: Cipher) -> dict[str, bytes]:
    """Replace the places that hold text, and return the JSON that each text stood for."""
    opened = [(each, *_decrypted(each, cipher)) for each in places if isinstance(each.value, str)]
    for place, _, value in opened:
        place.holder[place.steps[-1]] = value
    return {place.value: plaintext for place, plaintext, _ in opened}


def _decrypted(place: _Place, cipher: Cipher) -> tuple[bytes, Any]:
    """Its JSON, and the value of that."""
    try:
        plaintext = cipher.decrypt(place.value)
        return plaintext, json.loads(plaintext.decode())
    except Exception as error:
        problem = str(error) if type(error) is DecryptError else type(error).__name__
    # Raised out here, because the cause may hold the cleartext.
    raise DecryptError(f"cannot decrypt {path_of(place.steps)}: {problem}")


def _in_the_clear(urn: str, place: _Place) -> InvalidPayloadError:
    violation = f"{path_of(place.steps)}: not_encrypted"
    return InvalidPayloadError(
        f"data for {urn!r} was not sent, because of {violation}. "
        "Publish what EncryptedFields.encrypted(urn, data) returns",
        urn=urn,
        violation=violation,
    )
