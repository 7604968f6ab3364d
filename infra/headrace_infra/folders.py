"""Where Headrace keeps its files, out of other users' reach."""

import os
import tempfile
from pathlib import Path

from platformdirs import user_cache_path, user_state_path


def cache_dir() -> Path:
    """For what can be fetched or built again."""
    return Path(os.environ.get("HEADRACE_CACHE_DIR") or user_cache_path("headrace"))


def state_dir() -> Path:
    """For what an agent needs to get through an outage."""
    return Path(os.environ.get("HEADRACE_STATE_DIR") or user_state_path("headrace"))


def private_dir(path: Path) -> Path:
    """Make `path` a folder that only its owner can enter."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.stat().st_mode & 0o077:
        path.chmod(0o700)
    return path


def write_private(path: Path, data: bytes) -> None:
    """Write a file that only its owner can read. After any crash it is whole, or as it was before."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        Path(temporary).replace(path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
