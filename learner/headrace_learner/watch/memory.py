"""How much memory is left: on the machine, and under each cgroup limit that holds this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

# By the controller's name in /proc/self/cgroup, which is empty for version 2: the limit's file, the usage's, and the
# prefix of the statistics that count child groups too.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class Room(NamedTuple):
    place: str
    available: int
    total: int

    @property
    def share(self) -> float:
        return self.available / self.total


def least_room(root: Path = Path("/")) -> Room:
    machine = psutil.virtual_memory()
    rooms = [Room("the machine", machine.available, machine.total), *_cgroup_rooms(root)]
    return min(rooms, key=lambda room: room.share)


def _cgroup_rooms(root: Path) -> Iterator[Room]:
    try:
        groups = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controller, path in (group for group in groups if group[1] in _FILES):
        limit_file, usage_file, prefix = _FILES[controller]
        # A limit may be a parent's, and in a container the top of the mount may be the process's own group.
        for group in (own := Path(path.lstrip("/")), *own.parents):
            folder = root / "sys/fs/cgroup" / controller / group
            with suppress(OSError, ValueError):  # No limit is a missing file, or the word "max".
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                # The store fills the page cache up to the limit, and the kernel takes that back before it kills.
                cache = sum(int(stats.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield Room(f"the learner's cgroup, limited to {limit / 2**20:,.0f} MB,", limit - usage + cache, limit)
