"""Avro single-object encoding: two marker bytes, the schema's fingerprint, then the record."""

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
_HEADER_BYTES = 10


class _Format(NamedTuple):
    schema: Schema
    header: bytes


@cache
def _format(name: str) -> _Format:
    text = files("headrace_schemas").joinpath("avro", f"{name}.avsc").read_text(encoding="utf-8")
    schema = fastavro.parse_schema(json.loads(text))
    digest = fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO")
    return _Format(schema, _MARKER + bytes.fromhex(digest))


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
    header = data[:_HEADER_BYTES]
    for name in names:
        if header == _format(name).header:
            return name, _read(name, data)
    if not data.startswith(_MARKER):
        raise MalformedError(f"not Avro single-object encoding: expected c301 first, got {data[:2].hex()}")
    raise MalformedError(f"unknown schema fingerprint {header[2:].hex()}: expected {' or '.join(names)}")


def _read(name: str, data: bytes) -> dict[str, Any]:
    buffer = io.BytesIO(data)
    buffer.seek(_HEADER_BYTES)
    try:
        record = fastavro.schemaless_reader(buffer, _format(name).schema)
    except Exception as error:  # On damaged input fastavro raises whatever its parser runs into.
        raise MalformedError(f"damaged {name}: {type(error).__name__} {str(error)[:200]}") from error
    if buffer.tell() != len(data):
        raise MalformedError(f"damaged {name}: {len(data) - buffer.tell()} bytes follow the record")
    return cast(dict[str, Any], record)
