"""The durable replay store: immutable blocks of steps in RocksDB, in the order they were ingested."""

import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from msgspec.structs import replace

from headrace_learner.replay.blocks import Block, Bookmark, Cursor, Entry, Totals, pack, unpack, unpacked_size
from headrace_learner.replay.database import DamagedStoreError, Database, StoreError
from headrace_schemas.errors import HeadraceError, MalformedError
from headrace_schemas.spaces import Spaces
from headrace_schemas.steps import Steps, step_dtype
from headrace_schemas.stored import StoredFormat

__all__ = ["READ_BYTES", "DamagedStoreError", "ReplayStore", "StoreError"]

_SPACES_KEY, _TOTALS_KEY, _BLOCK, _MARK = b"format", b"totals", b"b", b"m"
_SPACES = StoredFormat("store", 1, Spaces)

READ_BYTES = 4 * 2**20
_READ_BLOCKS = 8192


def _block_key(steps: int, blocks: int) -> bytes:
    """A block is filed under the cursor at its end, so a seek finds it by step or by block number."""
    return _BLOCK + struct.pack(">QQ", steps, blocks)


class ReplayStore:
    """One thread writes; any may read. With `read_only`, it opens beside a running learner."""

    def __init__(self, path: Path, spaces: Spaces | None = None, read_only: bool = False) -> None:
        self.path = path
        self._db = Database(path, read_only)
        try:
            self._validate(spaces)
        except BaseException as error:
            self.close()
            if isinstance(error, MalformedError | msgspec.DecodeError):
                raise self._db.damaged(error) from error
            raise

    def _validate(self, expected: Spaces | None) -> None:
        if self._db.is_new and expected:
            self._write({_SPACES_KEY: _SPACES.encode(expected)}, Totals())
            self.sync()
        self.spaces = _SPACES.decode(self._db.get(_SPACES_KEY) or b"", self.path)
        if expected and expected != self.spaces:
            raise HeadraceError(
                f"spaces: the store in {self.path} holds steps with {self.spaces}, but the settings give "
                f"{expected}. A new problem needs a new name."
            )
        self.dtype = step_dtype(self.spaces)
        self.totals = msgspec.msgpack.decode(self._db.get(_TOTALS_KEY) or b"", type=Totals)
        if not self.holds(self.totals.head) or self.blocks_after(self.totals.head):
            raise MalformedError("its last block does not match its totals")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._db.close()

    def append(self, entries: Iterable[Entry], marks: dict[bytes, bytes]) -> None:
        """Steps, offsets, duplicate marks and counters go in one atomic write.

        Ingest always resumes from the offsets stored here, so after any crash each step is either in the
        store with its offset, or still to be read. That is the whole exactly-once argument.
        """
        totals, values = self.totals, {_MARK + key: mark for key, mark in marks.items()}
        for entry in entries:
            head = totals.head.after(entry.source, len(entry.rows) // self.dtype.itemsize)
            block = Block(head, entry.source, memoryview(entry.rows))
            values[_block_key(head.steps, head.blocks)] = pack(block)
            totals = replace(
                totals,
                head=head,
                episodes=totals.episodes + entry.episodes,
                rejected=totals.rejected + entry.rejected,
                duplicates=totals.duplicates + entry.duplicates,
                excluded=totals.excluded + entry.excluded,
                bookmarks=totals.bookmarks | {entry.source.partition: Bookmark(entry.source.end, entry.timestamp)},
            )
        self._write(values, totals)

    def amend(self, **changes: Any) -> None:
        """Change totals without adding a block."""
        self._write({}, replace(self.totals, **changes))

    def fill(self, blocks: Iterable[Block], marks: dict[bytes, bytes], totals: Totals) -> None:
        """Copy a checkpoint's contents into an empty store."""
        for block in blocks:
            self._db.write({_block_key(block.end.steps, block.end.blocks): pack(block)})
        self._write({_MARK + key: mark for key, mark in marks.items()}, totals)
        self.sync()

    def _write(self, values: dict[bytes, bytes], totals: Totals) -> None:
        self._db.write(values | {_TOTALS_KEY: msgspec.msgpack.encode(totals)})
        self.totals = totals

    def sync(self) -> None:
        """Writes survive a killed process at once, and a power cut from here on."""
        self._db.sync()

    def evict(self, before_step: int) -> None:
        """Delete the blocks that end before a step, and give their space back."""
        start, end = _block_key(0, 0), _block_key(before_step, 0)
        if any(self._scan(start, end, max_bytes=1)):
            self._db.drop(start, end)

    def mark(self, producer_id: bytes) -> bytes | None:
        return self._db.get(_MARK + producer_id)

    def marks_now(self) -> Callable[[], dict[bytes, bytes]]:
        """Freeze the duplicate marks, to be read later by calling the result."""
        read = self._db.freeze(_MARK, _MARK + b"\xff" * 17)
        return lambda: {key.removeprefix(_MARK): mark for key, mark in read().items()}

    def holds(self, cursor: Cursor) -> bool:
        """Whether `cursor` is a place in this store's history that has not been evicted."""
        key = _block_key(cursor.steps, cursor.blocks)
        return not cursor.blocks or [block.end for block in self._scan(key, key + b"\0")] == [cursor]

    @property
    def first_step(self) -> int:
        oldest = self.blocks_from(0, max_bytes=1)
        return self.start_of(oldest[0]) if oldest else self.totals.head.steps

    def start_of(self, block: Block) -> int:
        """The number of a block's first step."""
        return block.end.steps - len(block.rows) // self.dtype.itemsize

    def blocks_after(self, cursor: Cursor, max_bytes: int = READ_BYTES) -> list[Block]:
        return self._scan(_block_key(cursor.steps, cursor.blocks + 1), max_bytes=max_bytes)

    def blocks_from(self, step: int, max_bytes: int = READ_BYTES) -> list[Block]:
        """From the first block that ends at or after a step count."""
        return self._scan(_block_key(step, 0), max_bytes=max_bytes)

    def rows(self, span: range) -> Iterator[Steps]:
        """The steps with these numbers, in pieces whose size depends on nothing but `span`."""
        size = self.dtype.itemsize
        piece = max(1, READ_BYTES // size)
        for start in range(span.start, span.stop, piece):
            stop = min(start + piece, span.stop)
            steps = np.empty((stop - start) * size, np.uint8)
            view, filled, key = steps.data, start, _block_key(start + 1, 0)
            while filled < stop:
                blocks = self._scan(key, max_bytes=(stop - filled) * size)
                if not blocks:
                    raise self._db.damaged(f"it lacks step {filled}")
                for block in blocks:
                    first, last = self.start_of(block), min(block.end.steps, stop)
                    if first > filled:
                        raise self._db.damaged(f"it lacks step {filled}")
                    part = block.rows[(filled - first) * size : (last - first) * size]
                    view[(filled - start) * size : (last - start) * size], filled = part, last
                    if filled == stop:
                        break
                key = _block_key(block.end.steps, block.end.blocks + 1)
            yield steps.view(self.dtype)

    def _scan(self, start: bytes, end: bytes = _BLOCK + b"\xff", max_bytes: int = READ_BYTES) -> list[Block]:
        try:
            return [unpack(value, Block) for value in self._db.scan(start, end, max_bytes, _READ_BLOCKS, unpacked_size)]
        except MalformedError as error:
            raise self._db.damaged(error) from error
