"""RocksDB behind a lock, with its failures sorted into damage and a disk that refuses."""

import itertools
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rocksdict import AccessType, DBCompressionType, DBRecoveryMode, Options, Rdict, WriteBatch

from headrace_infra import probes
from headrace_infra.folders import private_dir
from headrace_schemas.errors import HeadraceError

_DATA_SUFFIXES = {".log", ".sst", ".blob"}
_DAMAGE_SIGNS = ("Corruption", "No such file")


class StoreError(HeadraceError):
    """The disk refused a read or a write."""


class DamagedStoreError(StoreError):
    """The store's files are not what was written."""


def _options() -> Options:
    options = Options(raw_mode=True)
    options.create_if_missing(True)
    # By default RocksDB silently drops all that follows damage in its log. Only a torn last write is normal.
    options.set_wal_recovery_mode(DBRecoveryMode.tolerate_corrupted_tail_records())
    # Blocks go to blob files, which are written once and deleted whole as eviction passes them.
    options.set_enable_blob_files(True)
    options.set_min_blob_size(512)
    options.set_compression_type(DBCompressionType.none())
    options.set_write_buffer_size(8 * 2**20)
    # RocksDB throttles writes to 16 MB/s once all but one of these are waiting to be flushed.
    options.set_max_write_buffer_number(12)
    options.set_max_open_files(256)
    options.set_keep_log_file_num(2)
    options.set_max_log_file_size(2**20)
    options.set_max_manifest_file_size(4 * 2**20)
    return options


class Database:
    """No RocksDB handle or iterator leaves this class, since each would keep the lock after `close`."""

    def __init__(self, path: Path, read_only: bool) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._closed = False
        self._frozen: dict[int, Any] = {}
        self._tickets = itertools.count()
        with self._access():
            self.is_new = self._check_files()
            if self.is_new and read_only:
                raise HeadraceError(f"there is no store in {path}; `headrace learn` makes one")
            access = AccessType.read_only() if read_only else AccessType.read_write()
            self._db = Rdict(str(private_dir(path)), _options(), {"default": _options()}, access)

    def _check_files(self) -> bool:
        """RocksDB starts afresh without CURRENT, and goes on without its log. Returns whether there is no data."""
        suffixes = {file.suffix for file in self._path.glob("*")} & _DATA_SUFFIXES
        if not (self._path / "CURRENT").exists():
            if suffixes:
                raise self.damaged("its file CURRENT is missing")
            return True
        if ".log" not in suffixes:
            raise self.damaged("its write-ahead log is missing")
        return False

    def damaged(self, how: object) -> DamagedStoreError:
        return DamagedStoreError(f"the store in {self._path} is damaged: {how}")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._frozen.clear()
            # Dropping the handle closes it. `Rdict.close` would fail on a full disk.
            vars(self).pop("_db", None)

    def get(self, key: bytes) -> bytes | None:
        with self._access():
            value: bytes | None = self._db.get(key)
        return value

    def write(self, values: dict[bytes, bytes]) -> None:
        """All or nothing."""
        batch = WriteBatch(raw_mode=True)
        for key, value in values.items():
            batch.put(key, value)
        with self._access():
            self._db.write(batch)

    def scan(
        self, start: bytes, end: bytes, max_bytes: int, max_count: int, size: Callable[[bytes], int]
    ) -> list[bytes]:
        """Values from key `start` up to `end`, until a limit is reached."""
        with self._access():
            values = []
            for _, value in _items(self._db.iter(), start, end):
                values.append(value)
                max_bytes -= size(value)
                if max_bytes <= 0 or len(values) == max_count:
                    break
        return values

    def freeze(self, start: bytes, end: bytes) -> Callable[[], dict[bytes, bytes]]:
        """Calling the result gives these keys as they are now."""
        with self._access():
            ticket = next(self._tickets)
            # An iterator sees the moment when it was made. One from rocksdict's `snapshot` sees later writes.
            self._frozen[ticket] = self._db.iter()

        def read() -> dict[bytes, bytes]:
            with self._access():
                return dict(_items(self._frozen[ticket], start, end))

        weakref.finalize(read, self._frozen.pop, ticket, None)
        return read

    def sync(self) -> None:
        self._unlocked(lambda db: db.flush_wal(True))

    def drop(self, start: bytes, end: bytes) -> None:
        """Delete keys, and give their space back."""
        self._unlocked(lambda db: db.delete_range(start, end))
        self._unlocked(lambda db: db.compact_range(start, end))

    def _unlocked(self, call: Callable[[Rdict], None]) -> None:
        """For slow calls that release the GIL, and must not hold up the writer."""
        with self._access():
            db = self._db
        try:
            with self._errors():
                call(db)
        finally:
            del db  # An error's traceback holds this frame.

    @contextmanager
    def _access(self) -> Iterator[None]:
        with self._lock, self._errors():
            if self._closed:
                raise StoreError(f"the store in {self._path} is closed")
            yield
        probes.beat()  # Filling a store, and reading one back at a start, can take minutes with no heartbeat.

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except HeadraceError:
            raise
        except Exception as error:  # rocksdict raises plain Exception, with RocksDB's status as its text.
            text = str(error)
            # The frames in the traceback hold handles and iterators.
            traceback.clear_frames(error.__traceback__)
            if any(sign in text for sign in _DAMAGE_SIGNS):
                raise self.damaged(text) from None
            raise StoreError(f"the store in {self._path} cannot use its disk: {text}") from None


def _items(iterator: Any, start: bytes, end: bytes) -> Iterator[tuple[bytes, bytes]]:
    iterator.seek(start)
    while iterator.valid() and (key := iterator.key()) < end:
        yield key, iterator.value()
        iterator.next()
    # Without this, a read error looks like the end.
    iterator.status()
