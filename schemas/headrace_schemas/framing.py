"""Avro single-object encoding: two marker bytes, the schema's fingerprint, then the record.

All records are made and read in this form. Kafka's clients change it to Confluent's framing, and back.
"""

import io
import json
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, cast

import fastavro
from fastavro.schema import fingerprint, to_parsing_canonical_form
from fastavro.types import Schema

from headrace_schemas.errors import MalformedError

_MARKER = b"\xc3\x01"
HEADER_BYTES = 10
_FOLDER = files("headrace_schemas").joinpath("avro")


class Unreadable(bytes):
    """A message as it came, in another framing, with the reason that it could not be changed to this one."""

    reason: str


class _Format(NamedTuple):
    schema: Schema
    header: bytes


def schema_text(name: str) -> str:
    return _FOLDER.joinpath(f"{name}.avsc").read_text(encoding="utf-8")


def header_of(schema: Schema) -> bytes:
    return _MARKER + bytes.fromhex(fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO"))


@cache
def record_names() -> dict[bytes, str]:
    """Every record of the contract, by its header."""
    names = [file.name.removesuffix(".avsc") for file in _FOLDER.iterdir() if file.name.endswith(".avsc")]
    return {_format(name).header: name for name in names}


def schema_of(name: str) -> Schema:
    return _format(name).schema


@cache
def _format(name: str) -> _Format:
    schema = fastavro.parse_schema(json.loads(schema_text(name)))
    return _Format(schema, header_of(schema))


def frame(name: str, record: Mapping[str, Any]) -> bytes:
    """Encode `record` with the schema in `<name>.avsc`."""
    schema, header = _format(name)
    buffer = io.BytesIO()
    buffer.write(header)
    fastavro.schemaless_writer(buffer, schema, record, strict=True)
    return buffer.getvalue()


def holds(data: bytes, name: str) -> bool:
    return data.startswith(_format(name).header)


def unframe(data: bytes | None, *names: str) -> tuple[str, dict[str, Any]]:
    """Decode a message that may hold any of the named records; give the name that it has, and its fields."""
    if not data:
        raise MalformedError("the message is empty")
    header = data[:HEADER_BYTES]
    for name in names:
        if header == _format(name).header:
            return name, read_body(name, data, HEADER_BYTES, schema_of(name))
    if isinstance(data, Unreadable):
        raise MalformedError(data.reason)
    if not data.startswith(_MARKER):
        raise MalformedError(f"not Avro single-object encoding: expected c301 first, got {data[:2].hex()}")
    raise MalformedError(f"unknown schema fingerprint {header[2:].hex()}: expected {' or '.join(names)}")


def read_body(name: str, data: bytes, start: int, writer: Schema, reader: Schema | None = None) -> dict[str, Any]:
    buffer = io.BytesIO(data)
    buffer.seek(start)
    try:
        record = fastavro.schemaless_reader(buffer, writer, reader)
    except Exception as error:  # On damaged input fastavro raises whatever its parser runs into.
        raise MalformedError(f"damaged {name}: {type(error).__name__} {str(error)[:200]}") from error
    if buffer.tell() != len(data):
        raise MalformedError(f"damaged {name}: {len(data) - buffer.tell()} bytes follow the record")
    return cast(dict[str, Any], record)
