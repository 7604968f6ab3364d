"""A joiner's state in RocksDB. It is only a cache: whatever it lacks is rebuilt from the decisions topic."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import msgspec
from rocksdict import (
    BlockBasedIndexType,
    BlockBasedOptions,
    Cache,
    DBCompressionType,
    Options,
    Rdict,
    WriteBatch,
    WriteOptions,
)

from headrace_infra.folders import private_dir
from headrace_schemas.errors import HeadraceError

ValueT = TypeVar("ValueT")

_BLOCK_CACHE_BYTES = 64 * 2**20
_encode = msgspec.msgpack.Encoder().encode


class CacheError(HeadraceError):
    """The cache is damaged, or its disk refuses."""


class JoinCache:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._errors():
            self._db = Rdict(str(private_dir(path)), _options(), {"default": _options()})
        # With no log, a crash takes the cache back to an earlier write, from which the topic carries it forward.
        self._unlogged = WriteOptions()
        self._unlogged.disable_wal = True  # type: ignore[assignment, method-assign]

    def get(self, key: bytes) -> bytes | None:
        try:
            value: bytes | None = self._db.get(key)
        except Exception:
            with self._errors():
                raise
        return value

    def write(self, changes: Iterator[tuple[bytes, Any]]) -> None:
        """All or nothing. None deletes its key."""
        batch = WriteBatch(raw_mode=True)
        for key, value in changes:
            batch.delete(key) if value is None else batch.put(key, _encode(value))
        with self._errors():
            self._db.write(batch, self._unlogged)

    def wipe(self, prefix: bytes) -> None:
        with self._errors():
            self._db.delete_range(prefix, prefix + b"\xff", self._unlogged)

    def close(self) -> None:
        with self._errors():
            self._db.close()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # rocksdict raises plain Exception.
            raise CacheError(f"the joiner's cache in {self._path}: {error}") from None


def _options() -> Options:
    table = BlockBasedOptions()
    table.set_bloom_filter(10, False)
    # Filters and indexes count against the block cache too, so memory does not grow with the number of windows.
    table.set_block_cache(Cache(_BLOCK_CACHE_BYTES))
    table.set_cache_index_and_filter_blocks(True)
    # In one piece, a file's filter would not fit the cache, and be read again for every key.
    table.set_index_type(BlockBasedIndexType.two_level_index_search())
    table.set_partition_filters(True)
    table.set_pin_top_level_index_and_filter(True)
    options = Options(raw_mode=True)
    options.create_if_missing(True)
    options.set_block_based_table_factory(table)
    options.set_compression_type(DBCompressionType.none())
    options.set_write_buffer_size(32 * 2**20)
    options.set_memtable_prefix_bloom_ratio(0.05)
    options.set_memtable_whole_key_filtering(True)
    # Queued messages go to blob files, which compaction does not copy.
    options.set_enable_blob_files(True)
    options.set_min_blob_size(1024)
    options.set_enable_blob_gc(True)
    options.set_max_open_files(256)
    options.set_keep_log_file_num(2)
    return options


class Table(Generic[ValueT]):
    """Values by name. Changes stay in memory until the transaction that they belong to has committed."""

    def __init__(self, cache: JoinCache, prefix: bytes, kind: type[ValueT]) -> None:
        self._read, self._prefix, self._decode = cache.get, prefix, msgspec.msgpack.Decoder(kind).decode
        self.changed: dict[str, ValueT | None] = {}
        """Set a value here, or None to delete it."""

    def get(self, name: str) -> ValueT | None:
        if name in self.changed:
            return self.changed[name]
        data = self._read(self._prefix + name.encode())
        try:
            return None if data is None else self._decode(data)
        except msgspec.DecodeError as error:
            raise CacheError(f"the joiner's cache holds a value that it cannot read: {error}") from None

    def take_changes(self) -> Iterator[tuple[bytes, ValueT | None]]:
        changed, self.changed, prefix = self.changed, {}, self._prefix
        return ((prefix + name.encode(), value) for name, value in changed.items())


class Names(msgspec.Struct, array_like=True):
    """What to look at again at some time."""

    time: int
    names: list[str]


class Timed(Protocol):
    @property
    def time(self) -> int: ...


TimedT = TypeVar("TimedT", bound=Timed)


class Queue(Generic[TimedT]):
    """First in, first out. `ends` is its first number and the one after its last; the caller saves them."""

    def __init__(self, cache: JoinCache, prefix: bytes, kind: type[TimedT], ends: list[int]) -> None:
        self.table, self._ends = Table(cache, prefix, kind), ends
        self._look()

    @property
    def empty(self) -> bool:
        return self._first is None

    def push(self, item: TimedT) -> None:
        self.table.changed[f"{self._ends[1]:016x}"] = item
        self._ends[1] += 1
        if self._first is None:
            self._look()

    def pop(self) -> TimedT:
        item = self._first
        assert item is not None
        self.table.changed[f"{self._ends[0]:016x}"] = None
        self._ends[0] += 1
        self._look()
        return item

    def _look(self) -> None:
        self._first = self.table.get(f"{self._ends[0]:016x}") if self._ends[0] < self._ends[1] else None
        self.first_time = math.inf if self._first is None else self._first.time
