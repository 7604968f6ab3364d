"""Random departures from the policy's action, each with the probability that off-policy estimates need."""

import math
from collections.abc import Sequence
from functools import cache
from random import Random

from headrace_schemas.actions import bounds_of
from headrace_schemas.spaces import Space

_MAX_DENSITY = 1e38


def epsilon_greedy(greedy: int, allowed: Sequence[int], epsilon: float, random: Random) -> tuple[int, float]:
    """A random draw can land on the greedy action too, and its probability counts both ways there."""
    action = random.choice(allowed) if random.random() < epsilon else greedy
    return action, epsilon / len(allowed) + (1 - epsilon if action == greedy else 0.0)


def bounded_noise(greedy: list[float], space: Space, level: float, random: Random) -> tuple[list[float], float]:
    """Each value is uniform within `level` times its range of the policy's, and within its bounds.

    The density is a multiple of the uniform one over the whole box, or NaN if no float32 holds it.
    """
    if not level:
        return greedy, math.nan
    action, density = [], 1.0
    for value, (middle, radius, least, most) in zip(greedy, _ranges(space), strict=True):
        if radius:
            unit = (value - middle) / radius
            low, high = max(-1.0, unit - 2 * level), min(1.0, unit + 2 * level)
            value = min(max(middle + radius * random.uniform(low, high), least), most)
            density *= 2 / (high - low) if high > low else math.inf
        action.append(value)
    return action, density if density < _MAX_DENSITY else math.nan


@cache
def _ranges(space: Space) -> list[tuple[float, ...]]:
    bounds = bounds_of(space)
    columns = bounds.middle, bounds.radius, bounds.inner_low, bounds.inner_high
    return list(zip(*(values.ravel().tolist() for values in columns), strict=True))
