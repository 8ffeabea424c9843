import json
import subprocess
import sys
from dataclasses import dataclass
from datetime import date

import pytest

from babelqueue import BabelQueue, EnvelopeCodec, InMemoryOutboxStore, Outbox
from babelqueue.exceptions import ConfigurationError, InvalidPayloadError, Reject
from babelqueue.schema import DirProvider, MapProvider, check, sensitive_paths, validate, wrap
from tests.payloads import SECRET, URN, body_of, deliver, drain
from tests.support import QUICK_RETRIES

ORDER = {
    "required": ["id"],
    "additionalProperties": False,
    "properties": {
        "id": {"type": "integer", "minimum": 1},
        "due": {"type": "string", "maxLength": 10},
        "lines": {"items": {"$ref": "#/$defs/line"}},
        "by_name": {"additionalProperties": {"type": "integer"}},
        "parent": {"$ref": "#"},
    },
    "$defs": {"line": {"properties": {"sku": {"anyOf": [{"enum": ["a"]}, {"type": "null"}]}}}},
}
PROVIDER = MapProvider({URN: ORDER})
MARK = {"x-gdpr-sensitive": True}


@dataclass
class Order:
    id: int
    due: date


@pytest.mark.parametrize(
    ("data", "violation"),
    [
        ({"id": 1.0, "due": "😀" * 10}, None),
        ({}, "id: missing_required"),
        ({"id": True}, "id: not_an_integer"),
        ({"id": 0}, "id: below_minimum"),
        ({"id": 1, "due": SECRET}, "due: breaks_maxLength"),
        ({"id": 1, "extra": SECRET}, "extra: additional_not_allowed"),
        ({"id": 1, "ada@example.com": 1}, "*: additional_not_allowed"),
        ({"id": 1, "by_name": {"ada": SECRET}}, "by_name.*: not_an_integer"),
        ({"id": 1, "parent": {"id": SECRET}}, "parent.id: not_an_integer"),
    ],
)
def test_a_violation_is_a_path_and_a_code(data, violation):
    assert check(PROVIDER, URN, data) == violation
    assert check(PROVIDER, "urn:test:other", data) is None


def test_validate_raises_an_ordinary_error_with_the_details():
    with pytest.raises(InvalidPayloadError) as raised:
        validate(PROVIDER, URN, {})
    assert (raised.value.urn, raised.value.violation) == (URN, "id: missing_required")
    assert not isinstance(raised.value, Reject)


def test_a_schema_chooses_its_draft():
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "dependencies": {"a": ["b"]}}
    assert check(MapProvider({URN: schema}), URN, {"a": 1}) == "b: missing_required"


def test_a_payload_too_deep_to_check_is_a_violation():
    data = {"id": 1}
    for _ in range(100_000):
        data = {"id": 1, "parent": data}
    assert check(PROVIDER, URN, data) == "<root>: nests_too_deeply"


def test_a_deep_misfit_among_recurring_alternatives_is_refused_without_a_search():
    branch = {"type": "object", "properties": {"in": {"$ref": "#"}}}
    provider = MapProvider({URN: {"anyOf": [branch, branch | {"required": ["in"]}]}})
    data = {"in": 1}
    assert check(provider, URN, data) == "in: breaks_anyOf"
    for _ in range(100):
        data = {"in": data}
    assert check(provider, URN, data) == "<root>: breaks_schema"


def test_a_pattern_that_gives_up_says_so():
    provider = MapProvider({URN: {"properties": {"page": {"pattern": "^((?!<script).)*$"}}}})
    assert check(provider, URN, {"page": "<script"}) == "page: breaks_pattern"
    assert check(provider, URN, {"page": "x" * 2_000_000}) == "page: too_long_for_pattern"


def test_formats_and_encodings_are_notes_in_every_draft():
    notes = {"format": "email", "contentEncoding": "base64", "contentMediaType": "application/json"}
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "properties": {"a": notes}}
    assert check(MapProvider({URN: schema}), URN, {"a": "{"}) is None


def test_a_lone_surrogate_is_one_character_and_hides_no_violation():
    assert check(PROVIDER, URN, {"id": 1, "due": "\udc80" * 10}) is None
    assert check(PROVIDER, URN, {"id": 1, "due": "\udc80" * 11}) == "due: breaks_maxLength"
    assert check(PROVIDER, URN, {"id": 1, "by_name": {"\udc80": 1}}) is None


def test_receive_dead_letters_a_misfit_on_the_way_to_the_next_message():
    with BabelQueue("memory://", schemas=PROVIDER) as app:
        app.transport.publish("default", body_of({"id": 0}))
        app.publish(URN, {"id": 1})
        with app.receive(timeout=0, delivery="at-most-once") as message:
            assert message.data == {"id": 1}
        assert "id: below_minimum" in drain(app)["dead_letter"]["error"]


def test_an_outbox_checks_the_schemas_that_it_is_given():
    store = InMemoryOutboxStore()
    outbox = Outbox(store, schemas={URN: ORDER})
    with pytest.raises(InvalidPayloadError, match="id: below_minimum"):
        outbox.write(EnvelopeCodec.make(URN, {"id": 0}))
    outbox.write(EnvelopeCodec.make(URN, Order(1, date.min)))
    assert store.pending_count() == 1


def test_a_reference_to_elsewhere_is_refused_though_it_could_be_fetched(tmp_path):
    (tmp_path / "id.json").write_text("{}")
    schema = {"properties": {"id": {"$ref": (tmp_path / "id.json").as_uri()}}}
    with pytest.raises(ConfigurationError, match="nothing is fetched"):
        wrap(MapProvider({URN: schema}), URN, lambda data: None)


@pytest.mark.parametrize("schemas", [{URN: {"type": "text"}}, {URN: "{}"}, {URN: 5}, "a.json"])
def test_bad_schemas_raise_at_start_up(schemas):
    with pytest.raises(ConfigurationError):
        BabelQueue("memory://", schemas=schemas)


def test_a_manifest_lists_files_beside_it(tmp_path):
    manifest = tmp_path / "registry.json"
    manifest.write_text(json.dumps({"schemas": [{"urn": URN, "schema": "order.json"}]}))
    with pytest.raises(ConfigurationError, match=r"order\.json"):
        DirProvider(manifest)
    (tmp_path / "order.json").write_text(json.dumps(ORDER))
    assert check(DirProvider(str(manifest)), URN, {}) == "id: missing_required"


def test_an_app_checks_what_it_publishes_and_keeps_the_handlers_type():
    got = []
    with BabelQueue("memory://", schemas={URN: ORDER}, **QUICK_RETRIES) as app:

        @app.handler(URN)
        async def handler(order: Order):
            got.append(order)

        with pytest.raises(InvalidPayloadError, match="id: below_minimum"):
            app.publish(URN, Order(0, date.min))
        app.publish(URN, Order(1, date.min))
        assert drain(app) is None
    assert got == [Order(1, date.min)]


@pytest.mark.parametrize("on_the_app", [True, False])
def test_a_misfit_is_dead_at_once_with_its_path_and_no_value(on_the_app, caplog):
    got = []
    with BabelQueue("memory://", schemas=PROVIDER if on_the_app else None) as app:
        handler = got.append if on_the_app else wrap(PROVIDER, URN, got.append)
        record = deliver(app, handler, {"id": 1, "lines": [{"sku": SECRET}]})["dead_letter"]
    assert (got, record["attempts"]) == ([], 1)
    assert "lines[0].sku: " in record["error"]
    assert SECRET not in str(record) + caplog.text


@pytest.mark.parametrize("draft", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
@pytest.mark.parametrize(
    ("price", "fits"),
    [(19.99, True), (0.07, True), (10**400, True), ("text", True), (19.995, False)],
    ids=lambda value: str(value)[:8],
)
def test_a_multiple_is_judged_by_its_decimal_digits(draft, price, fits):
    properties = {"price": {"multipleOf": 0.01}, "part": {"$ref": "#"}}
    provider = MapProvider({URN: {**draft, "properties": properties}})
    violation = check(provider, URN, {"part": {"price": price}})
    assert violation == (None if fits else "part.price: breaks_multipleOf")


def test_marks_are_found_through_references_and_combinations():
    schema = {
        "properties": {
            "people": {"items": {"$ref": "#/$defs/a~1person"}},
            "card": {"anyOf": [MARK, {"type": "null"}]},
            "open": {"x-gdpr-sensitive": False, "default": MARK},
            "tree": {"$ref": "#/$defs/tree"},
        },
        "$defs": {
            "a/person": {"properties": {"email": {"x-gdpr-sensitive": "contact"}}},
            "tree": {"items": {"$ref": "#/$defs/tree"}},
        },
    }
    assert sensitive_paths(schema) == [("card", ""), ("people[].email", "contact")]


@pytest.mark.parametrize(
    "schema",
    [
        {"additionalProperties": MARK},
        {"patternProperties": {"^a": MARK}},
        {"properties": {"pair": {"prefixItems": [MARK]}}},
        {"properties": {"email": MARK, "boss": {"$ref": "#"}}},
        {"properties": {"boss": {"$ref": "person.json"}}},
        {"items": {"$dynamicRef": "#a"}, "$defs": {"a": {"$dynamicAnchor": "a", **MARK}}},
    ],
)
def test_a_mark_that_cannot_be_honoured_raises(schema):
    with pytest.raises(ConfigurationError, match="x-gdpr-sensitive"):
        sensitive_paths(schema)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ('{"type": "object"}', "must be a mapping, not str"),
        (None, "must be a mapping, not NoneType"),
        ([MARK], "must be a mapping, not list"),
        ({"properties": ["email"]}, "at its root: properties must map names to schemas"),
        ({"properties": {"a": {"properties": None}}}, "at a: properties must map"),
        ({"properties": {"email": "x-gdpr-sensitive"}}, "at email: a property's schema must"),
        ({"$ref": 7}, "ref must be text"),
        ({"default": object()}, "only what JSON can, not object"),
        ({"title": "\udc80"}, "cannot be written as JSON"),
    ],
)
def test_a_malformed_schema_has_its_fault_named(schema, cause):
    with pytest.raises(ConfigurationError, match=cause):
        sensitive_paths(schema)


@pytest.mark.parametrize(
    ("statement", "extra"),
    [("BabelQueue('memory://', schemas={'u': {}})", "schema"), ("AesGcmCipher(bytes(32))", "gdpr")],
)
def test_extras_are_needed_only_when_used_and_name_themselves(statement, extra):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["jsonschema_rs", "cryptography", "pydantic"]))
from babelqueue import BabelQueue
from babelqueue.gdpr import AesGcmCipher
{statement}
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stderr.endswith(f"pip install '.[{extra}]' in its clone\n")
