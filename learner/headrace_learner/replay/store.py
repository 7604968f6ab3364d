"""The durable replay store: immutable blocks of steps in RocksDB, in the order they were ingested."""

import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from msgspec.structs import replace
from rocksdict import AccessType, DBCompressionType, Options, Rdict, WriteBatch

from headrace_infra.folders import private_dir
from headrace_learner.replay.blocks import Block, Bookmark, Cursor, Entry, Totals
from headrace_schemas.errors import HeadraceError, MalformedError
from headrace_schemas.spaces import Spaces
from headrace_schemas.steps import Steps, step_dtype
from headrace_schemas.stored import StoredFormat

_SPACES_KEY, _TOTALS_KEY, _BLOCK, _MARK = b"format", b"totals", b"b", b"m"
_SPACES = StoredFormat("store", 1, Spaces)
_decode_block = msgspec.msgpack.Decoder(Block).decode

READ_BYTES = 4 * 2**20
_READ_BLOCKS = 8192


class StoreError(HeadraceError):
    """The disk refused a read or a write."""


class DamagedStoreError(StoreError):
    """The store's files are not what was written."""


def _block_key(steps: int, blocks: int) -> bytes:
    """A block is filed under the cursor at its end, so a seek finds it by step or by block number."""
    return _BLOCK + struct.pack(">QQ", steps, blocks)


def _options() -> Options:
    options = Options(raw_mode=True)
    options.create_if_missing(True)
    # Blocks go to blob files, which are written once and deleted whole as eviction passes them.
    options.set_enable_blob_files(True)
    options.set_min_blob_size(512)
    options.set_compression_type(DBCompressionType.none())
    options.set_write_buffer_size(16 * 2**20)
    options.set_max_write_buffer_number(4)
    options.set_max_open_files(256)
    options.set_keep_log_file_num(2)
    options.set_max_log_file_size(2**20)
    options.set_max_manifest_file_size(4 * 2**20)
    return options


class ReplayStore:
    """One thread writes; any may read. With `read_only`, it opens beside a running learner."""

    def __init__(self, path: Path, spaces: Spaces | None = None, read_only: bool = False) -> None:
        self.path = path
        self._lock = threading.RLock()
        self._closed = False
        if read_only and not (path / "CURRENT").exists():
            raise HeadraceError(f"there is no store in {path}; `headrace learn` makes one")
        with self._access():
            access = AccessType.read_only() if read_only else AccessType.read_write()
            self._db = Rdict(str(private_dir(path)), _options(), {"default": _options()}, access)
        try:
            with self._access():
                self._validate(spaces)
        except BaseException:
            self.close()
            raise

    def _validate(self, expected: Spaces | None) -> None:
        if (stored := self._db.get(_SPACES_KEY)) is None and expected:
            self._write({_SPACES_KEY: (stored := _SPACES.encode(expected))}, Totals())
        self.spaces = _SPACES.decode(stored or b"", self.path)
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
        with self._lock:
            self._closed = True
            # Dropping the handle closes it. `Rdict.close` would flush too, and fail on a full disk.
            vars(self).pop("_db", None)

    def append(self, entries: Iterable[Entry], marks: dict[bytes, bytes]) -> None:
        """Steps, offsets, duplicate marks and counters go in one atomic write.

        Ingest always resumes from the offsets stored here, so after any crash each step is either in the
        store with its offset, or still to be read. That is the whole exactly-once argument.
        """
        totals, values = self.totals, {_MARK + key: mark for key, mark in marks.items()}
        for entry in entries:
            head = totals.head.after(entry.source, len(entry.rows) // self.dtype.itemsize)
            block = Block(head, entry.source, memoryview(entry.rows))
            values[_block_key(head.steps, head.blocks)] = msgspec.msgpack.encode(block)
            totals = replace(
                totals,
                head=head,
                episodes=totals.episodes + entry.episodes,
                rejected=totals.rejected + entry.rejected,
                duplicates=totals.duplicates + entry.duplicates,
                bookmarks=totals.bookmarks | {entry.source.partition: Bookmark(entry.source.end, entry.timestamp)},
            )
        self._write(values, totals)

    def amend(self, **changes: Any) -> None:
        """Change totals without adding a block."""
        self._write({}, replace(self.totals, **changes))

    def fill(self, blocks: Iterable[Block], marks: dict[bytes, bytes], totals: Totals) -> None:
        """Copy a checkpoint's contents into an empty store."""
        for block in blocks:
            self._write({_block_key(block.end.steps, block.end.blocks): msgspec.msgpack.encode(block)}, totals)
        self._write({_MARK + key: mark for key, mark in marks.items()}, totals)
        self.sync()

    def _write(self, values: dict[bytes, bytes], totals: Totals) -> None:
        batch = WriteBatch(raw_mode=True)
        for key, value in values.items():
            batch.put(key, value)
        batch.put(_TOTALS_KEY, msgspec.msgpack.encode(totals))
        with self._access():
            self._db.write(batch)
        self.totals = totals

    def sync(self) -> None:
        """Writes survive a killed process at once, and a power cut from here on."""
        self._unlocked(lambda db: db.flush_wal(True))

    def evict(self, before_step: int) -> None:
        """Delete the blocks that end before a step, and give their space back."""
        start, end = _block_key(0, 0), _block_key(before_step, 0)
        if any(self._scan(start, end, max_bytes=1)):
            self._unlocked(lambda db: db.delete_range(start, end))
            self._unlocked(lambda db: db.compact_range(start, end))

    def mark(self, producer_id: bytes) -> bytes | None:
        with self._access():
            mark: bytes | None = self._db.get(_MARK + producer_id)
        return mark

    def marks_now(self) -> Callable[[], dict[bytes, bytes]]:
        """Freeze the duplicate marks, to be read later by calling the result. Drop it before closing."""
        with self._access():
            snapshot = self._db.snapshot()

        def read() -> dict[bytes, bytes]:
            with self._access():
                return {key[1:]: mark for key, mark in _items(snapshot.iter(), _MARK, _MARK + b"\xff" * 17)}

        return read

    def holds(self, cursor: Cursor) -> bool:
        """Whether `cursor` is a place in this store's history that has not been evicted."""
        key = _block_key(cursor.steps, cursor.blocks)
        return not cursor.blocks or [block.end for block in self._scan(key, key + b"\0")] == [cursor]

    @property
    def first_step(self) -> int:
        oldest = self.blocks_from(0, max_bytes=1)
        return oldest[0].end.steps - len(oldest[0].rows) // self.dtype.itemsize if oldest else 0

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
                if not blocks or blocks[0].end.steps - len(blocks[0].rows) // size > filled:
                    raise DamagedStoreError(f"the store in {self.path} lacks step {filled}")
                for block in blocks:
                    first, last = block.end.steps - len(block.rows) // size, min(block.end.steps, stop)
                    part = block.rows[(filled - first) * size : (last - first) * size]
                    view[(filled - start) * size : (last - start) * size], filled = part, last
                    if filled == stop:
                        break
                key = _block_key(block.end.steps, block.end.blocks + 1)
            yield steps.view(self.dtype)

    def _scan(self, start: bytes, end: bytes = _BLOCK + b"\xff", max_bytes: int = READ_BYTES) -> list[Block]:
        blocks: list[Block] = []
        with self._access():
            for _, value in _items(self._db.iter(), start, end):
                blocks.append(_decode_block(value))
                max_bytes -= len(blocks[-1].rows)
                if max_bytes <= 0 or len(blocks) == _READ_BLOCKS:
                    break
        return blocks

    def _unlocked(self, call: Callable[[Rdict], None]) -> None:
        """For slow calls that release the GIL, and must not hold up the writer."""
        with self._access():
            db = self._db
        with self._errors():
            call(db)

    @contextmanager
    def _access(self) -> Iterator[None]:
        with self._lock, self._errors():
            if self._closed:
                raise StoreError(f"the store in {self.path} is closed")
            yield

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (MalformedError, msgspec.DecodeError) as error:
            raise DamagedStoreError(f"the store in {self.path} is damaged: {error}") from error
        except HeadraceError:
            raise
        except Exception as error:  # rocksdict raises plain Exception, with RocksDB's status as its text.
            text = str(error)
            # The traceback holds iterators, and they would keep RocksDB's lock after `close`.
            error.__traceback__ = None
            if "Corruption" in text or "No such file" in text:
                raise DamagedStoreError(f"the store in {self.path} is damaged: {text}") from None
            raise StoreError(f"the store in {self.path} cannot use its disk: {text}") from None


def _items(iterator: Any, start: bytes, end: bytes) -> Iterator[tuple[bytes, bytes]]:
    iterator.seek(start)
    while iterator.valid() and (key := iterator.key()) < end:
        yield key, iterator.value()
        iterator.next()
    # Without this, a read error looks like the end.
    iterator.status()
