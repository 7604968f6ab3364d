"""Steps in memory: one numpy structured array, a row per step, read by column."""

import struct
from collections.abc import Iterator
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from headrace_schemas.spaces import Spaces

Steps: TypeAlias = NDArray[np.void]

# The squares of a layer's activations must still fit in float32, or normalising them gives NaN.
MAX_MAGNITUDE = 1e15

ARMS = ("live", "candidate", "baseline")
LIVE, CANDIDATE, BASELINE = range(len(ARMS))

# Name and `struct` code of each one-value field, in row order.
SCALARS = {
    "episode": "q",
    "index": "q",
    "event_time": "q",
    "version": "q",
    "rollout": "q",
    "reward": "d",
    "action": "i",
    "applied": "i",
    "probability": "f",
    "exploration": "f",
    "arm": "B",
    "terminated": "B",
    "truncated": "B",
}

# A row is these bytes, then the observation's and the next observation's.
pack_scalars = struct.Struct("<" + "".join(SCALARS.values()) + "x").pack


@cache
def step_dtype(spaces: Spaces) -> np.dtype[np.void]:
    """The layout of a row. The padding byte keeps observations aligned, and rows free of unset memory."""
    return np.dtype(
        [(name, "<" + code) for name, code in SCALARS.items()]
        + [("padding", "B")]
        + [(name, "<f4", spaces.observation_shape) for name in ("observation", "next_observation")]
    )


def opaque(steps: Steps, field: str) -> Steps:
    """A view of a column with one item for each step, which numpy copies several times faster than small arrays."""
    return steps.view(_opaque_dtype(steps.dtype))[field]


@cache
def _opaque_dtype(dtype: np.dtype[np.void]) -> np.dtype[np.void]:
    return np.dtype([(name, f"V{dtype[name].itemsize}") for name in dtype.names or ()])


def observations(steps: Steps, field: str) -> NDArray[np.float32]:
    """A contiguous copy of `observation` or `next_observation`."""
    return opaque(steps, field).copy().view("<f4").reshape(len(steps), *steps.dtype[field].shape)


def ends_episode(steps: Steps) -> NDArray[np.bool_]:
    return np.array(steps["terminated"] | steps["truncated"], np.bool_)


def find_faults(steps: Steps, spaces: Spaces) -> Iterator[tuple[str, str, NDArray[np.intp]]]:
    """Yield (field, what was expected, row numbers) for each rule that some rows break."""
    for field, expected, valid in _rules(steps, spaces):
        if not valid.all():
            yield field, expected, np.flatnonzero(~valid.reshape(len(steps), -1).all(axis=1))


def _rules(steps: Steps, spaces: Spaces) -> Iterator[tuple[str, str, NDArray[np.bool_]]]:
    for field in ("observation", "next_observation", "reward"):
        values = steps[field] if field == "reward" else observations(steps, field)
        yield field, f"finite values within ±{MAX_MAGNITUDE:g}", np.abs(values) <= MAX_MAGNITUDE
    for field in ("action", "applied"):
        yield field, f"0 to {spaces.action.n - 1}", (steps[field] >= 0) & (steps[field] < spaces.action.n)
    for field in ("terminated", "truncated"):
        yield field, "0 or 1", steps[field] <= 1
    # NaN stands for an unknown probability, and passes.
    yield "probability", "above 0 and at most 1", ~((steps["probability"] <= 0) | (steps["probability"] > 1))
    yield "exploration", "0 to 1", (steps["exploration"] >= 0) & (steps["exploration"] <= 1)
    yield "index", "0 or more", steps["index"] >= 0
    yield "arm", f"0 to {len(ARMS) - 1}", steps["arm"] < len(ARMS)
