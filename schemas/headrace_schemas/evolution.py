"""Reads records that were written with another version of one of the contract's schemas."""

import json
from typing import Any

import fastavro
from fastavro.schema import to_parsing_canonical_form

from headrace_schemas.errors import MalformedError
from headrace_schemas.framing import frame, header_of, read_body, record_names, schema_of

_MOST_CHARACTERS = 100_000
_MOST_DEPTH = 16
_TOO_DEEP = f"it has types nested more than {_MOST_DEPTH} deep"
_PRIMITIVES = ("boolean", "int", "long", "float", "double", "bytes", "string")


class WriterSchema:
    """A producer's schema, which is not trusted. Raises `MalformedError` if it cannot be read safely."""

    def __init__(self, text: str) -> None:
        if len(text) > _MOST_CHARACTERS:
            raise MalformedError(f"it has more than {_MOST_CHARACTERS:,} characters")
        try:
            # The canonical form has no logical types, whose conversions can cost any amount of time.
            canonical = json.loads(to_parsing_canonical_form(json.loads(text)))
            self._schema = fastavro.parse_schema(canonical)
        except Exception as error:  # fastavro raises whatever its parser runs into.
            raise MalformedError(f"it is not an Avro schema: {type(error).__name__} {str(error)[:200]}") from error
        is_record = isinstance(canonical, dict) and canonical["type"] == "record"
        self._name = canonical["name"].rpartition(".")[2] if is_record else ""
        if self._name not in record_names().values():
            raise MalformedError(f"expected one of Headrace's records, got {self._name[:200] or 'no record'}")
        try:
            _depth(canonical, {})
        except RecursionError:
            raise MalformedError(_TOO_DEEP) from None
        header = header_of(self._schema)
        self._same = header if header in record_names() else None

    def translate(self, data: bytes, start: int) -> bytes:
        """The record that begins at `start`, as Headrace would have framed it."""
        if self._same:
            return self._same + data[start:]
        # fastavro skips an unknown field without seeing the end of the data, so a false length would never end.
        read_body(self._name, data, start, self._schema)
        record = read_body(self._name, data, start, self._schema, schema_of(self._name))
        try:
            return frame(self._name, record)
        except Exception as error:  # As for a number that its type cannot hold.
            raise MalformedError(f"invalid {self._name}: {str(error)[:200]}") from error


def _depth(schema: Any, named: dict[str, int]) -> int:
    """With no recursion, and no value of no bytes, the work of reading a message is bounded by its size."""
    if isinstance(schema, str):
        if schema in _PRIMITIVES or schema in named:
            return named.get(schema, 0)
        raise MalformedError("it has a null outside a union" if schema == "null" else "it has a recursive type")
    if isinstance(schema, list):
        parts = [branch for branch in schema if branch != "null"]
    elif schema["type"] in ("record", "error", "fixed"):
        parts = [field["type"] for field in schema.get("fields", [])]
        if not parts and not (isinstance(size := schema.get("size"), int) and size > 0):
            raise MalformedError("it has a type that takes no bytes")
    else:
        parts = [schema[key] for key in ("items", "values") if key in schema]
    if (depth := 1 + max([_depth(part, named) for part in parts], default=0)) > _MOST_DEPTH:
        raise MalformedError(_TOO_DEEP)
    if isinstance(schema, dict) and "name" in schema:
        named[schema["name"]] = depth
    return depth
