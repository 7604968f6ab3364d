"""The store's unit: the good steps of consecutive messages in one partition."""

import struct
import zlib
from typing import NamedTuple, TypeVar

import lz4.block
import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from headrace_schemas.errors import MalformedError
from headrace_schemas.records import Exclusion, OffsetRange, PartitionOffset, reaches_no_further

PackedT = TypeVar("PackedT")


class Cursor(Struct, frozen=True, array_like=True):
    """The place after a store's first `blocks` blocks, which hold `steps` steps."""

    steps: int = 0
    blocks: int = 0
    chain: int = 0
    """A running checksum of the blocks' offsets. It tells apart two stores that ingested in other orders."""

    def after(self, source: OffsetRange, steps: int) -> "Cursor":
        link = struct.pack("<4q", source.partition, source.start, source.end, steps)
        return Cursor(self.steps + steps, self.blocks + 1, zlib.crc32(link, self.chain))


class Block(Struct, frozen=True, array_like=True):
    end: Cursor
    source: OffsetRange
    rows: memoryview


class Bookmark(Struct, frozen=True, array_like=True):
    """How far a partition has been stored."""

    offset: int
    timestamp: int
    """Of the message before `offset`. If Kafka has another one there, its log was cut and rewritten."""


class Totals(Struct, frozen=True):
    head: Cursor = Cursor()
    episodes: int = 0
    rejected: int = 0
    duplicates: int = 0
    missed: int = 0
    topic_id: str | None = None
    bookmarks: dict[int, Bookmark] = field(default_factory=dict)
    exclusions: tuple[Exclusion, ...] = ()
    excluded: int = 0

    @classmethod
    def of(cls, ranks: "list[Totals]") -> "Totals":
        """Of all ranks' stores together. Its head only counts."""
        if len(ranks) == 1:
            return ranks[0]
        counters = "episodes", "rejected", "duplicates", "missed", "excluded"
        return replace(
            ranks[0],
            head=Cursor(sum(one.head.steps for one in ranks), sum(one.head.blocks for one in ranks)),
            bookmarks={partition: mark for one in ranks for partition, mark in one.bookmarks.items()},
            **{name: sum(getattr(one, name) for one in ranks) for name in counters},
        )

    def agrees_with(self, exclusions: tuple[Exclusion, ...]) -> bool:
        """Whether the store would hold just the same, had it always been under these."""
        differing = set(self.exclusions) ^ set(exclusions)
        for number in {one.number for one in differing}:
            # Two of a number are the same exclusion, before and after it was lifted.
            *unlifted, one = sorted((one for one in differing if one.number == number), key=lambda one: len(one.lifted))
            first = one.lifted if unlifted else one.offsets
            if one.topic_id == self.topic_id and not reaches_no_further(self.offsets, first):
                return False
        return True

    @property
    def offsets(self) -> tuple[PartitionOffset, ...]:
        return tuple(PartitionOffset(partition, mark.offset) for partition, mark in sorted(self.bookmarks.items()))


class Entry(NamedTuple):
    """A block to be, and what it adds to the totals."""

    source: OffsetRange
    timestamp: int
    rows: bytes
    episodes: int = 0
    rejected: int = 0
    duplicates: int = 0
    excluded: int = 0
    earned: bytes | None = None
    """`rows`, and those rejected only for an observation: their rewards still count for or against a version."""


def pack(blocks: Block | list[Block]) -> bytes:
    """Each observation is in two neighbouring rows, and most other fields repeat, so LZ4 more than halves them.

    It also pays for itself in time, since RocksDB's checksums are slower than it is.
    """
    packed: bytes = lz4.block.compress(msgspec.msgpack.encode(blocks), mode="fast", acceleration=4)
    return packed


def unpack(data: bytes, kind: type[PackedT]) -> PackedT:
    try:
        return msgspec.msgpack.decode(lz4.block.decompress(data), type=kind)
    except (lz4.block.LZ4BlockError, ValueError, msgspec.DecodeError) as error:
        raise MalformedError(f"a block cannot be read: {error}") from error


def unpacked_size(data: bytes) -> int:
    return int.from_bytes(data[:4], "little")


def merged(blocks: list[Block]) -> tuple[OffsetRange, ...]:
    """The blocks' offsets, with neighbours joined."""
    ranges: list[OffsetRange] = []
    for block in blocks:
        source = block.source
        if ranges and (ranges[-1].partition, ranges[-1].end) == (source.partition, source.start):
            source = OffsetRange(source.partition, ranges.pop().start, source.end)
        ranges.append(source)
    return tuple(ranges)
