"""A trainer's state, as plain values."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace


class Progress(Struct, frozen=True):
    first_step: int = 0
    """The oldest step that can be drawn."""
    steps: int = 0
    episodes: int = 0
    updates: int = 0
    credit: float = 0.0
    """Updates earned by admitted steps and not yet run."""
    masked: bool = False
    """Whether any admitted step had a mask."""
    reward_function: str | None = None
    """Name and hash of the one that shaped rewards."""
    pretrain_from: int = 0
    """The update count at which pretraining began."""

    @classmethod
    def of(cls, ranks: "list[Progress]") -> "Progress":
        """Of all ranks together."""
        sums = {
            name: sum(getattr(one, name) for one in ranks) for name in ("first_step", "steps", "episodes", "credit")
        }
        return replace(ranks[0], masked=any(one.masked for one in ranks), **sums)


class Snapshot(NamedTuple):
    """All of a trainer but its steps, which are in the store."""

    progress: Progress
    algorithm: dict[str, np.ndarray]
    replay: dict[str, np.ndarray]
