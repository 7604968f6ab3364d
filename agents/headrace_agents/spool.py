"""Sealed messages on local disk, for as long as Kafka has not taken them."""

import fcntl
import logging
import os
import re
import uuid
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from headrace_infra.folders import private_dir, write_private
from headrace_schemas.stored import StoredFormat

logger = logging.getLogger(__name__)

_BLOCK_BYTES = 4096
_FILE_NAME = re.compile(r"\d+-[0-9a-f]{32}-\d+-(\d+)")


class Sealed(Struct, frozen=True):
    """A message as it is sent, however often."""

    key: bytes
    value: bytes
    headers: dict[str, str]
    shard: int | None = None
    """Its partition of the decisions topic. With none, it is for the transitions topic."""


_FORMAT = StoredFormat("spool", 1, Sealed)


def message_name(sealed_at: int, producer_id: bytes, sequence: int, steps: int) -> str:
    """Names sort in the order of sealing."""
    return f"{sealed_at:020}-{producer_id.hex()}-{sequence:020}-{steps}"


def steps_in(name: str) -> int:
    return int(name.rpartition("-")[2])


class Spool:
    """One process's folder under `root`. Its lock tells other processes that the owner is alive."""

    def __init__(self, root: Path, limit_bytes: int) -> None:
        self._root = private_dir(root)
        self._limit_bytes = limit_bytes
        self._sizes: dict[str, int] = {}
        self._used_bytes = 0
        # The folder is locked before it gets a name that others would look at.
        hidden = private_dir(root / f".{uuid.uuid4().hex}")
        self._lock = _lock(hidden)
        self.folder = hidden.rename(root / hidden.name[1:])

    def __contains__(self, name: str) -> bool:
        return name in self._sizes

    def write(self, name: str, message: Sealed) -> None:
        """Raises `OSError` if the spool or the disk is full."""
        data = _FORMAT.encode(message)
        if self._used_bytes + _on_disk(len(data)) > self._limit_bytes:
            raise OSError(f"the spool is at its limit of {self._limit_bytes:,} bytes")
        write_private(self.folder / name, data)
        self._count(name, len(data))

    def read(self, name: str) -> Sealed:
        return _FORMAT.decode((self.folder / name).read_bytes(), self.folder / name)

    def remove(self, name: str) -> None:
        if name in self._sizes:
            self.leave(name)
            # A file that stays is sent again one day, and dropped by the learner as a duplicate.
            with suppress(OSError):
                (self.folder / name).unlink()

    def leave(self, name: str) -> None:
        """Stop tracking a file, which stays for a later process."""
        self._used_bytes -= self._sizes.pop(name)

    def adopt(self) -> list[str]:
        """Take over what processes that have ended left behind, and return it, oldest first."""
        names = []
        for folder in self._root.glob("[0-9a-f]*"):
            try:
                lock = _lock(folder)
            except OSError:
                continue
            try:
                for file in list(folder.iterdir()):
                    if _FILE_NAME.fullmatch(file.name):
                        self._count(file.name, file.rename(self.folder / file.name).stat().st_size)
                        names.append(file.name)
                    elif file.match(".*.tmp"):
                        file.unlink()
                # Anything else may be a later release's, and stays.
                if not any(folder.iterdir()):
                    folder.rmdir()
            except FileNotFoundError:
                pass  # Another process adopted the folder between the listing and the lock.
            except OSError as error:
                logger.error("cannot take over the spool in %s: %s", folder, error)
            finally:
                os.close(lock)
        return sorted(names)

    def close(self) -> None:
        with suppress(OSError):
            self.folder.rmdir()
        self.release()

    def release(self) -> None:
        """A forked child calls this too: its copy of the lock would keep the parent looking alive."""
        with suppress(OSError):
            os.close(self._lock)
        self._lock = -1

    def _count(self, name: str, size: int) -> None:
        self._sizes[name] = _on_disk(size)
        self._used_bytes += self._sizes[name]


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
