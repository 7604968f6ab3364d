import io
import json

import fastavro
import pytest

from headrace_schemas.errors import MalformedError
from headrace_schemas.evolution import WriterSchema
from headrace_schemas.framing import HEADER_BYTES, frame, record_names, schema_text, unframe
from tests.support.plain_steps import plain, transition_schema

BODY = frame("Transition", plain())[HEADER_BYTES:]


def with_field(kind):
    return WriterSchema(json.dumps(transition_schema({"name": "extra", "type": kind})))


def record(name, *kinds):
    return {"type": "record", "name": name, "fields": [{"name": f"f{n}", "type": kind} for n, kind in enumerate(kinds)]}


def array(items):
    return {"type": "array", "items": items}


def translated(schema, values):
    fastavro.schemaless_writer(body := io.BytesIO(), schema, values)
    return unframe(WriterSchema(json.dumps(schema)).translate(body.getvalue(), 0), "Transition")[1]


@pytest.mark.parametrize(("header", "name"), record_names().items())
def test_each_of_the_contracts_own_schemas_is_taken_as_it_is(header, name):
    assert WriterSchema(schema_text(name)).translate(b"12345body", 5) == header + b"body"


def test_a_new_field_is_ignored_wherever_it_is_and_a_missing_one_gets_its_default():
    schema = transition_schema({"name": "site", "type": ["null", record("Site", "string", array("long"))]})
    schema["fields"] = [field for field in schema["fields"][::-1] if field["name"] != "version"]
    assert translated(schema, plain(site={"f0": "north", "f1": [1, 2]})) == plain(version=0)


def test_a_required_field_that_is_missing_is_named():
    schema = transition_schema()
    schema["fields"] = [field for field in schema["fields"] if field["name"] != "reward"]
    with pytest.raises(MalformedError, match="reward"):
        translated(schema, plain())


def doubling(levels):
    kind = record("R0", "int")
    for level in range(1, levels):
        kind = record(f"R{level}", kind, f"R{level - 1}")
    return kind


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (array("null"), "a null outside a union"),
        (array({"type": "null"}), "a null outside a union"),
        (array(record("Empty")), "takes no bytes"),
        (array({"type": "fixed", "name": "Nothing", "size": 0}), "takes no bytes|must be a positive integer"),
        (["null", "Transition"], "recursive"),
        (doubling(40), "nested more than 16 deep"),
        ({"type": "enum", "name": "Long", "symbols": ["a" * 100_000]}, "more than 100,000 characters"),
        ("Undefined", "not an Avro schema"),
    ],
)
def test_a_schema_that_could_cost_more_than_its_messages_size_is_refused(kind, reason):
    with pytest.raises(MalformedError, match=reason):
        with_field(kind)


@pytest.mark.parametrize(
    "text", ["", "[" * 50_000, '"string"', '["null"]', json.dumps(record("Order", "int"))], ids=len
)
def test_anything_but_one_of_the_contracts_records_is_refused(text):
    with pytest.raises(MalformedError):
        WriterSchema(text)


FIXED = {"type": "fixed", "name": "Byte", "size": 1}
ENUM = {"type": "enum", "name": "One", "symbols": ["a"]}


@pytest.mark.parametrize(
    "items", ["boolean", "int", "float", "double", "bytes", "string", ["null"], FIXED, ENUM], ids=str
)
def test_a_false_length_in_a_new_field_ends_with_the_message(items):
    fastavro.schemaless_writer(length := io.BytesIO(), "long", 2**60)
    with pytest.raises(MalformedError, match="damaged Transition"):
        with_field(array(items)).translate(BODY + length.getvalue(), 0)


def test_logical_types_are_not_converted():
    writer = with_field({"type": "long", "logicalType": "timestamp-millis"})
    fastavro.schemaless_writer(no_date := io.BytesIO(), "long", 2**62)
    assert writer.translate(BODY + no_date.getvalue(), 0) == frame("Transition", plain())
