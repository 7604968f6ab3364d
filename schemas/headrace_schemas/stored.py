"""The envelope of stored values: a line with their kind, format version and hash, then MessagePack."""

import hashlib
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from headrace_schemas.errors import HeadraceError, MalformedError

ValueT = TypeVar("ValueT")


class NewerFormatError(HeadraceError):
    """Written by a later release. It is not damaged, so it must be neither skipped nor deleted."""


@dataclass(frozen=True)
class StoredFormat(Generic[ValueT]):
    kind: str
    version: int
    type: type[ValueT]

    def encode(self, value: ValueT) -> bytes:
        body = msgspec.msgpack.encode(value)
        return f"headrace {self.kind} {self.version} {hashlib.sha256(body).hexdigest()}\n".encode() + body

    def decode(self, data: bytes, source: object) -> ValueT:
        """`source` names where the data came from, for errors."""
        line, _, body = data.partition(b"\n")
        words = line[:200].split(b" ")
        if len(words) < 4 or words[:2] != [b"headrace", self.kind.encode()] or not words[2].isdigit():
            raise MalformedError(f"{source} is damaged: it does not start as a Headrace {self.kind} does")
        if int(words[2]) > self.version:
            raise NewerFormatError(
                f"{source} has {self.kind} format {int(words[2])}, and this release reads up to "
                f"{self.version}. Upgrade Headrace."
            )
        if hashlib.sha256(body).hexdigest().encode() != words[3]:
            raise MalformedError(f"{source} is damaged: its contents do not match their hash")
        try:
            return msgspec.msgpack.decode(body, type=self.type)
        except msgspec.DecodeError as error:
            raise MalformedError(f"{source} is damaged: {error}") from error
