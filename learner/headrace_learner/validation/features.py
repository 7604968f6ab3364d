"""Random features of an observation and an action, on which a ridge regression can fit rewards and values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace_learner.guard.sequential import Floats
from headrace_schemas.actions import to_unit
from headrace_schemas.spaces import Spaces
from headrace_schemas.steps import Steps, observations

WIDTH = 128


class Features:
    def __init__(self, spaces: Spaces, steps: Steps) -> None:
        random, count, self._action = np.random.default_rng(0), len(steps), spaces.action
        both = np.zeros((2 * count, WIDTH))
        parts = zip(*(observations(steps, field) for field in ("observation", "next_observation")), strict=True)
        for space, part in zip(spaces.observation, parts, strict=True):
            values = np.concatenate(part).reshape(2 * count, -1)
            if space.type == "discrete":
                kinds, places = np.unique(values.ravel(), return_inverse=True)
                both += random.standard_normal((len(kinds), WIDTH))[places]
            else:
                values = values.astype(np.float32 if space.image_shape else np.float64)
                scaled = np.arcsinh((values - values.mean(0)) / (values.std(0) + 1e-30))
                both += scaled @ (random.standard_normal((space.size, WIDTH), np.float32) / np.float32(space.size**0.5))
        both = both / len(spaces.observation) ** 0.5 + random.normal(0, 0.5, WIDTH)
        self._now, self._next = both[:count], both[count:]
        self._actions = random.standard_normal((spaces.action.n or spaces.action.size, WIDTH))

    def of(self, actions: NDArray[Any], following: bool = False) -> Floats:
        """With each step's observation, or its next one. The last feature is always 1."""
        space = self._action
        acted = self._actions[actions] if space.n else to_unit(actions, space) @ self._actions / space.size**0.5
        features: Floats = np.maximum((self._next if following else self._now) + acted, 0)
        features[:, -1] = 1
        return features


def ridge(gram: Floats) -> Floats:
    """The inverse that a ridge regression applies. The constant goes all but free."""
    return np.asarray(np.linalg.inv(gram + np.diag([1.0] * (WIDTH - 1) + [1e-6])), np.float64)
