"""What a checkpoint is: a small manifest that names objects by their hash."""

import re
from typing import NamedTuple

from msgspec import Struct

from headrace_learner.ranks.seat import ALONE, Seat
from headrace_learner.replay.blocks import Cursor, Totals
from headrace_learner.training.snapshot import Progress
from headrace_schemas.records import Position
from headrace_schemas.spaces import Spaces
from headrace_schemas.stored import StoredFormat


class CheckpointId(NamedTuple):
    """Sorts oldest first."""

    branch: int
    number: int

    def __str__(self) -> str:
        return f"{self.branch}-{self.number}"

    @classmethod
    def parse(cls, text: str) -> "CheckpointId | None":
        match = re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", text)
        return cls(int(match[1]), int(match[2])) if match else None


class Ref(Struct, frozen=True, array_like=True):
    sha256: str
    size: int


class Segment(Struct, frozen=True, array_like=True):
    """An object that holds consecutive blocks of the store."""

    ref: Ref
    first_step: int
    end: Cursor


class Summary(Struct, frozen=True):
    """What every location's copy of a checkpoint has in common."""

    id: CheckpointId
    created_at: int
    position: Position
    spaces: Spaces
    settings: str
    progress: Progress
    cursor: Cursor
    """How far the store had been admitted to training."""
    totals: Totals
    version: int
    """The highest policy version by then."""
    restored_from: CheckpointId | None = None
    seat: Seat = ALONE
    """Of the rank that took it. Its steps and counters are that rank's alone."""
    device: str = "cpu"

    def reaches(self, topic_id: str | None, earliest: dict[int, int]) -> bool:
        """Whether a topic that starts at the offsets `earliest` holds everything since this checkpoint."""
        offsets = {partition: bookmark.offset for partition, bookmark in self.totals.bookmarks.items()}
        whole = all(offsets.get(partition, 0) >= offset for partition, offset in earliest.items())
        return whole and topic_id == self.totals.topic_id


class Checkpoint(Struct, frozen=True):
    summary: Summary
    state: Ref
    """Networks, optimiser and the rest of the trainer, as safetensors."""
    priorities: tuple[Ref, ...]
    """All of them as of some checkpoint, then what changed in each later one."""
    marks: tuple[Ref, ...]
    segments: tuple[Segment, ...]

    @property
    def refs(self) -> list[Ref]:
        return [self.state, *self.priorities, *self.marks, *(segment.ref for segment in self.segments)]


# The version covers the objects too.
FORMAT = StoredFormat("checkpoint", 1, Checkpoint)
