"""One place that holds checkpoints: a folder, or anything else that fsspec can reach."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from headrace_infra.folders import private_dir, write_private
from headrace_learner.checkpoints.manifest import FORMAT, Checkpoint, CheckpointId, Ref
from headrace_learner.ranks.seat import ALONE, Seat
from headrace_learner.settings import Settings, redacted
from headrace_schemas.errors import HeadraceError, MalformedError

_SUFFIX, _RANK = ".checkpoint", "rank"


class LocationError(HeadraceError):
    """A location cannot be reached, read or written. What it holds may be fine."""


class Stamp(NamedTuple):
    """What a listing says of a file. If it changes, so has the file."""

    size: int
    written: object


def locations(settings: Settings) -> list["Location"]:
    """The learner's own folder first. Loops can share a mirror, since each has a folder in it."""
    mirrors = [f"{mirror.rstrip('/')}/{settings.name}" for mirror in settings.checkpoints.mirrors]
    return [Location(url) for url in dict.fromkeys([str(settings.loop_dir / "checkpoints"), *mirrors])]


class Location:
    """Holds `<id>.checkpoint` files, and the objects that they name in `objects/`. Ranks have one each, within."""

    def __init__(self, url: str, seat: Seat = ALONE) -> None:
        self._url, self.seat = url, seat
        self._called_at: float | None = None

    def __str__(self) -> str:
        return redacted(self._url)

    @property
    def silent_seconds(self) -> float:
        """How long the call in progress has gone unanswered."""
        called_at = self._called_at
        return 0.0 if called_at is None else time.monotonic() - called_at

    def of_rank(self, seat: Seat) -> "Location":
        return self if seat == ALONE else Location(f"{self._url}/{seat.named(_RANK)}", seat)

    def of_all_ranks(self) -> list["Location"]:
        """Of any number of ranks that has written here."""
        seats = filter(None, (Seat.of(name, _RANK) for name in self._list("")))
        return list(map(self.of_rank, sorted({ALONE, *seats})))

    def ids(self) -> list[CheckpointId]:
        """Newest first."""
        names = (name.removesuffix(_SUFFIX) for name in self._list("") if name.endswith(_SUFFIX))
        return sorted(filter(None, map(CheckpointId.parse, names)), reverse=True)

    def read(self, checkpoint: CheckpointId) -> Checkpoint:
        name = f"{checkpoint}{_SUFFIX}"
        return FORMAT.decode(self._read(name), f"{self}/{name}")

    def write(self, checkpoint: Checkpoint) -> None:
        self._write(f"{checkpoint.summary.id}{_SUFFIX}", FORMAT.encode(checkpoint))

    def delete(self, checkpoint: CheckpointId) -> None:
        with self._errors():
            self._files.rm_file(self._path(f"{checkpoint}{_SUFFIX}"))

    def objects(self) -> dict[str, Stamp]:
        return self._list("objects")

    def get(self, ref: Ref) -> bytes:
        data = self._read(f"objects/{ref.sha256}")
        if hashlib.sha256(data).hexdigest() != ref.sha256:
            raise MalformedError(f"{self}/objects/{ref.sha256} is damaged: its contents do not match its hash")
        return data

    def put(self, ref: Ref, data: bytes) -> None:
        self._write(f"objects/{ref.sha256}", data)

    def discard(self, name: str) -> None:
        with self._errors():
            self._files.rm_file(self._path(f"objects/{name}"))

    @cached_property
    def _target(self) -> tuple[Any, str]:
        files, root = fsspec.url_to_fs(self._url, use_listings_cache=False)
        return files, root

    @property
    def _files(self) -> Any:
        return self._target[0]

    def _path(self, name: str) -> str:
        return f"{self._target[1]}/{name}".rstrip("/")

    def _list(self, folder: str) -> dict[str, Stamp]:
        with self._errors():
            try:
                entries = self._files.ls(self._path(folder), detail=True)
            except FileNotFoundError:
                return {}
        return {
            PurePosixPath(entry["name"]).name: Stamp(entry["size"], entry.get("mtime") or entry.get("ETag"))
            for entry in entries
        }

    def _read(self, name: str) -> bytes:
        with self._errors():
            try:
                data: bytes = self._files.cat_file(self._path(name))
            except FileNotFoundError:
                raise MalformedError(f"{self}/{name} is missing") from None
        return data

    def _write(self, name: str, data: bytes) -> None:
        """Counts only once it has been read back."""
        with self._errors():
            path = self._path(name)
            if isinstance(self._files, LocalFileSystem):
                # fsspec neither restricts a file to its owner nor syncs it.
                own = Path(self._path(""))
                if self.seat != ALONE:
                    private_dir(own.parent)
                private_dir(own)
                private_dir(Path(path).parent)
                write_private(Path(path), data)
            else:
                self._files.pipe_file(path, data)
        if self._read(name) != data:
            raise LocationError(f"{self}/{name} reads back as something other than what was written")

    @contextmanager
    def _errors(self) -> Iterator[None]:
        self._called_at = time.monotonic()
        try:
            yield
        except HeadraceError:
            raise
        except Exception as error:  # Each of fsspec's backends raises its own client's errors.
            raise LocationError(redacted(f"{self}: {type(error).__name__}: {error}")) from error
        finally:
            self._called_at = None
