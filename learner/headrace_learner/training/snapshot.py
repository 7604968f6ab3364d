"""A trainer's state, as plain values."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct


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


class Snapshot(NamedTuple):
    """All of a trainer but its steps, which are in the store."""

    progress: Progress
    algorithm: dict[str, np.ndarray]
    replay: dict[str, np.ndarray]
