import asyncio
import base64
import copy
import json
import math
import subprocess
from dataclasses import dataclass
from decimal import Decimal

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from babelqueue import BabelQueue, EnvelopeCodec, Reject, Retry, idempotency
from babelqueue.exceptions import ConfigurationError, DecryptError, InvalidPayloadError
from babelqueue.gdpr import AesGcmCipher, EncryptedFields, protect, unprotect
from babelqueue.outbox import InMemoryOutboxStore, Outbox, OutboxRelay
from babelqueue.retries import RetryStore, durable_retry
from benchmarks.peers import peer_python
from tests.payloads import SECRET, URN, body_of, deliver, drain, received
from tests.support import QUICK_RETRIES

KEY = bytes(range(32))
CIPHER = AesGcmCipher(KEY)
MARK = {"x-gdpr-sensitive": True}
SCHEMA = {
    "properties": {
        "card": {"type": "string", "maxLength": 20, **MARK},
        "pay": {"type": "number", **MARK},
        "people": {"items": {"properties": {"email": {"x-gdpr-sensitive": "contact"}}}},
        "home": {"properties": {"street": MARK}, **MARK},
    }
}
FIELDS = EncryptedFields({URN: SCHEMA}, CIPHER)
CLEAR = {
    "id": 7,
    "card": SECRET,
    "pay": 1e22,
    "people": [{"email": "zoë/😀"}, {"email": None}, {}],
    "home": {"street": "High St", "floor": [9007199254740993, 1.0]},
}


@pytest.fixture
def app():
    with BabelQueue("memory://", schemas=FIELDS, **QUICK_RETRIES) as app:
        yield app


def protected(data, cipher=CIPHER):
    data = copy.deepcopy(data)
    protect(data, SCHEMA, cipher)
    return data


def test_marked_fields_become_a_nonce_and_the_ciphertext_of_their_sorted_json():
    data = protected(CLEAR)
    sealed = base64.b64decode(data["home"])
    plaintext = AESGCM(KEY).decrypt(sealed[:12], sealed[12:], None)
    assert plaintext == b'{"floor":[9007199254740993,1.0],"street":"High St"}'
    assert (data["id"], data["people"][2]) == (7, {})
    assert data["card"] != protected(CLEAR)["card"]
    unprotect(data, SCHEMA, CIPHER)
    assert data == CLEAR


class Base64:
    """Shows what each SDK gives to its cipher, so that the peer needs no cryptography."""

    def encrypt(self, plaintext):
        return base64.b64encode(plaintext).decode()

    def decrypt(self, ciphertext):
        return base64.b64decode(ciphertext)


PEER = """
import base64, json, sys, types
from babelqueue.gdpr import protect, unprotect
cipher = types.SimpleNamespace(
    encrypt=lambda plaintext: base64.b64encode(plaintext).decode(), decrypt=base64.b64decode
)
schema, clear, ours = json.load(sys.stdin)
protect(clear, schema, cipher)
unprotect(ours, schema, cipher)
json.dump([clear, ours], sys.stdout)
"""


def test_the_published_sdk_decrypts_ours_and_we_theirs():
    ours = protected(CLEAR, Base64())
    # It cannot decrypt a mark inside a mark, even in its own output.
    schema = {"properties": SCHEMA["properties"] | {"home": MARK}}
    given = json.dumps([schema, CLEAR, ours])
    answer = subprocess.check_output([peer_python(), "-I", "-c", PEER], input=given, text=True)
    theirs, decrypted = json.loads(answer)
    assert (theirs, decrypted) == (ours, CLEAR)
    unprotect(theirs, SCHEMA, Base64())
    assert theirs == CLEAR


def test_an_object_that_appears_twice_is_encrypted_once():
    data = protected({"people": [{"email": "a"}] * 2})
    unprotect(data, SCHEMA, CIPHER)
    assert data == {"people": [{"email": "a"}] * 2}


@pytest.mark.parametrize("bad", [{"pay": math.nan}, {"people": ({"email": SECRET},)}])
def test_what_cannot_be_protected_raises_and_changes_nothing(bad):
    data = {"card": SECRET} | bad
    with pytest.raises(InvalidPayloadError):
        protect(data, SCHEMA, CIPHER)
    assert data == {"card": SECRET} | bad


@pytest.mark.parametrize(
    "bad",
    [SECRET, "", AesGcmCipher(bytes(16)).encrypt(b"1"), CIPHER.encrypt(SECRET.encode())],
    ids=["plain text", "empty", "first cipher text", "second cipher text"],
)
def test_what_cannot_be_decrypted_raises_and_changes_nothing(bad):
    sealed = protected(CLEAR) | {"home": bad}
    data = copy.deepcopy(sealed)
    with pytest.raises(DecryptError, match="cannot decrypt home") as raised:
        unprotect(data, SCHEMA, CIPHER)
    assert data == sealed
    assert SECRET not in str(raised.value) and raised.value.__context__ is None


def test_old_keys_still_decrypt():
    rotated = AesGcmCipher(bytes(32), KEY)
    assert rotated.decrypt(CIPHER.encrypt(b"1")) == b"1"
    assert AesGcmCipher(bytes(32)).decrypt(rotated.encrypt(b"1")) == b"1"


def test_misuse_raises_a_configuration_error():
    with pytest.raises(ConfigurationError, match="32 bytes"):
        AesGcmCipher("x" * 32)
    with pytest.raises(ConfigurationError, match="AesGcmCipher"):
        EncryptedFields({}, KEY)
    with pytest.raises(ConfigurationError, match="has no schema"):
        FIELDS.encrypted("urn:test:misspelt", CLEAR)


def test_a_handler_gets_cleartext_and_nobody_elses_dict_changes(app):
    got, mine = [], copy.deepcopy(CLEAR)
    sealed = FIELDS.encrypted(URN, mine)

    @app.handler(URN)
    async def handler(data, meta, envelope):
        got.extend([data, envelope["data"]])

    app.publish(URN, sealed)
    assert drain(app) is None
    assert (got, mine) == ([CLEAR, sealed], CLEAR)


@pytest.mark.parametrize("data", [{"card": SECRET}, {"pay": 1}])
def test_the_app_refuses_to_publish_cleartext(app, data):
    with pytest.raises(InvalidPayloadError, match="not_encrypted"):
        app.publish(URN, data)
    assert app.stats().ready == 0


def test_the_schema_is_checked_on_the_cleartext(app, caplog):
    sealed = FIELDS.encrypted(URN, {"card": SECRET * 2})
    with pytest.raises(InvalidPayloadError, match="card: breaks_maxLength"):
        app.publish(URN, sealed)
    dead = deliver(app, lambda data: None, sealed)
    assert dead["dead_letter"]["error"].endswith("card: breaks_maxLength")
    assert SECRET not in str(dead) + caplog.text


@dataclass
class Salary:
    pay: Decimal


def test_an_encrypted_number_keeps_its_digits(app):
    sealed = {"pay": CIPHER.encrypt(b"0.12345678901234567890")}
    assert str(received(app, Salary, sealed).pay) == "0.12345678901234567890"


def test_a_typed_payload_can_be_encrypted():
    data = FIELDS.encrypted(URN, Salary(Decimal("1.10")))
    assert CIPHER.decrypt(data["pay"]) == b'"1.10"'


def raising(error_for):
    def handler(data):
        try:
            int(data["card"])
        except ValueError as cause:
            raise error_for(data["card"]) from cause

    return handler


@pytest.mark.parametrize(
    ("error_for", "attempts", "text"),
    [
        (RuntimeError, 3, "RuntimeError, whose text is withheld"),
        (SystemExit, 3, "SystemExit, whose text is withheld"),
        (KeyError, 1, "KeyError, whose text is withheld"),
        (Retry, 3, "Retry, whose text is withheld"),
        (lambda card: Reject(f"no card {card.upper()}"), 1, "Reject, whose text is withheld"),
        (lambda card: Reject("no such card"), 1, "no such card"),
    ],
)
def test_a_failure_keeps_its_fate_and_shows_no_cleartext(app, caplog, error_for, attempts, text):
    sealed = protected({"card": SECRET})
    dead = deliver(app, raising(error_for), sealed, permanent=(KeyError,))
    record = dead["dead_letter"]
    assert (dead["data"], record["attempts"]) == (sealed, attempts)
    assert record["error"].startswith(text) and "in handler" in record["traceback"]
    assert SECRET not in (str(dead) + caplog.text).lower()


def test_a_retry_keeps_its_delay(app):
    deliver(app, raising(lambda card: Retry(card, after=60)), protected({"card": SECRET}))
    assert app.stats().delayed == 1


def test_a_duplicate_that_meets_a_claim_waits_and_uses_no_attempt(app):
    store = idempotency.InMemoryStore()
    app.register(URN, idempotency.wrap(store, lambda data: None), max_attempts=1)
    store.claim(app.publish(URN, protected({"card": SECRET})), "another worker")
    app.run(max_messages=1)
    assert app.stats().dead == 0
    assert json.loads(app.transport.pop("default", timeout=10).body)["attempts"] == 0


async def times_out(card):
    await asyncio.sleep(60)


async def is_cancelled(card):
    raise asyncio.CancelledError


async def raises_a_group(card):
    raise BaseExceptionGroup("both", [SystemExit(), ValueError(card)])


@pytest.mark.parametrize("recover", [times_out, is_cancelled, raises_a_group])
def test_an_interrupted_recovery_shows_no_cleartext(app, caplog, recover):
    async def handler(data):
        try:
            int(data["card"])
        except ValueError:
            await recover(data["card"])

    dead = deliver(app, handler, protected({"card": SECRET}), max_attempts=1, timeout=0.05)
    assert "in handler" in dead["dead_letter"]["traceback"]
    assert SECRET not in str(dead) + caplog.text


def test_a_wrong_key_is_retried_since_the_right_one_may_be_on_its_way(app):
    sealed = protected({"card": SECRET}, AesGcmCipher(bytes(32)))
    record = deliver(app, lambda data: None, sealed)["dead_letter"]
    assert (record["exception"], record["attempts"]) == ("DecryptError", 3)


def test_a_marked_field_that_came_in_the_clear_is_withheld_too(app, caplog):
    clear = {"pay": 987654.25}
    dead = deliver(app, lambda data: {}[data["pay"]], clear)
    assert "987654" not in str(dead["dead_letter"]) + caplog.text


def test_receive_gives_cleartext_and_never_what_it_cannot_decrypt(app):
    app.transport.publish("default", body_of(protected(CLEAR, AesGcmCipher(bytes(32)))))
    with app.receive(timeout=0) as message:
        assert message is None
    assert drain(app)["dead_letter"]["exception"] == "DecryptError"
    app.publish(URN, protected(CLEAR))
    with app.receive(timeout=0) as message:
        assert message.data == CLEAR


def raise_in_the_block(app):
    with pytest.raises(ValueError, match=SECRET), app.receive() as message:
        int(message.data["card"])


def raise_in_an_async_block(app):
    async def main():
        async with app.receive() as message:
            int(message.data["card"])

    with pytest.raises(ValueError, match=SECRET):
        asyncio.run(main())


def dead_letter_by_hand(app):
    with app.receive() as message:
        message.dead_letter(f"no card {message.data['card']}")


@pytest.mark.parametrize("fail", [raise_in_the_block, raise_in_an_async_block, dead_letter_by_hand])
def test_a_failure_under_receive_records_no_cleartext(fail, caplog):
    sealed = protected({"card": SECRET})
    with BabelQueue("memory://", schemas=FIELDS, max_attempts=1) as app:
        app.publish(URN, sealed)
        fail(app)
        dead = drain(app)
    assert dead["data"] == sealed and "withheld" in dead["dead_letter"]["error"]
    assert SECRET not in str(dead) + caplog.text


def test_an_outbox_neither_saves_nor_relays_cleartext(app, caplog):
    store, clear = InMemoryOutboxStore(), EnvelopeCodec.make(URN, {"card": SECRET})
    with pytest.raises(InvalidPayloadError, match="card: not_encrypted"):
        Outbox(store).write(clear)
    assert store.pending_count() == 0
    from_elsewhere = store.save(EnvelopeCodec.encode(clear), "default")
    Outbox(store).write(EnvelopeCodec.make(URN, FIELDS.encrypted(URN, {"card": SECRET})))
    result = OutboxRelay(app.transport, store).flush()
    assert (result.published, result.failed, app.stats().ready) == (1, 1, 1)
    assert "not_encrypted" in store.last_error_of(from_elsewhere)
    assert SECRET not in store.last_error_of(from_elsewhere) + caplog.text


def test_an_outbox_takes_the_ciphertext_of_any_key_in_the_process():
    store, others = InMemoryOutboxStore(), EncryptedFields({URN: SCHEMA}, AesGcmCipher(b"k" * 32))
    for fields in (FIELDS, others):
        Outbox(store).write(EnvelopeCodec.make(URN, fields.encrypted(URN, CLEAR)))
    assert store.pending_count() == 2


def stored_in(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


def test_an_idempotency_key_made_from_cleartext_works_and_is_not_stored(app, tmp_path):
    runs = []
    with idempotency.SqliteStore(f"sqlite:///{tmp_path}/keys.db") as store:
        app.register(URN, idempotency.wrap(store, runs.append, key=lambda data: data["card"]))
        app.publish_many(URN, [protected({"card": SECRET}) for _ in range(2)])
        drain(app)
        assert (len(runs), store.seen(SECRET), store.result(SECRET)) == (1, True, None)
        assert SECRET.encode() not in stored_in(tmp_path)
        store.forget(SECRET)
        assert not store.seen(SECRET)


def test_a_durable_retry_stores_no_cleartext(app, tmp_path):
    with RetryStore(f"sqlite:///{tmp_path}/retries.db") as store:
        charge = durable_retry(key=str, store=store)(int)
        deliver(app, lambda data: charge(data["card"]), protected({"card": SECRET}))
        record = store.get(SECRET)
        assert record.exhausted and record.last_error.startswith("ValueError")
        assert SECRET.encode() not in stored_in(tmp_path)
        store.reset(SECRET)
        assert store.get(SECRET) is None


def test_a_schema_whose_only_mark_would_encrypt_nothing_is_refused():
    with pytest.raises(ConfigurationError, match="root"):
        EncryptedFields({URN: {**MARK, "properties": {"card": {}}}}, CIPHER)
