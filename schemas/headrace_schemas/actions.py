"""The range of a Box action, as arrays."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace_schemas.spaces import Space


class Bounds(NamedTuple):
    low: NDArray[Any]
    high: NDArray[Any]
    """Both rounded to the action's dtype, so that any value within the true bounds passes once it is rounded too."""
    inner_low: NDArray[Any]
    inner_high: NDArray[Any]
    """Both rounded inwards. A policy stays within them, and so within the true bounds."""
    middle: NDArray[np.float64]
    radius: NDArray[np.float64]


@cache
def bounds_of(action: Space) -> Bounds:
    low, high = (np.array(values, np.float64).reshape(action.shape) for values in (action.low, action.high))
    near_low, near_high = low.astype(action.dtype), high.astype(action.dtype)
    inner_low = np.where(near_low < low, np.nextafter(near_low, near_high), near_low)
    inner_high = np.where(near_high > high, np.nextafter(near_high, near_low), near_high)
    # Halved first, since the width of a finite range can be infinite.
    return Bounds(
        near_low, near_high, inner_low, inner_high, np.array(low / 2 + high / 2), np.array(high / 2 - low / 2)
    )


def to_unit(actions: NDArray[Any], action: Space) -> NDArray[np.float32]:
    """A row of values from −1 to 1 for each action. A value whose bounds are equal becomes 0."""
    bounds = bounds_of(action)
    unit = (actions - bounds.middle) / np.where(bounds.radius > 0, bounds.radius, np.inf)
    return np.array(unit.reshape(len(actions), action.size), np.float32)
