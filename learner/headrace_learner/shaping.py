"""Rewards for training, made from raw steps by the user's function. The store keeps only the raw ones."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace_learner import plugins
from headrace_learner.settings import RewardSettings
from headrace_schemas.actions import bounds_of
from headrace_schemas.spaces import Spaces
from headrace_schemas.steps import FINITE, MAX_MAGNITUDE, Steps, column, observations, step_dtype

MAX_TERMS = 32
_KEY = "rewards.function"
_RECENT_STEPS = 1000


class RawSteps(NamedTuple):
    """What a reward function gets: arrays with a row for each step. A Dict observation is a dict of them."""

    observation: Any
    action: NDArray[Any]
    """The one applied."""
    reward: NDArray[np.float64]
    next_observation: Any
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]


class Shaper:
    """A step that the function fails on gets NaN, and is not trained on."""

    def __init__(self, spaces: Spaces, settings: RewardSettings) -> None:
        self._spaces, self._name = spaces, str(settings.function)
        self._function, code = plugins.load(_KEY, self._name)
        with plugins.blamed(_KEY, self._name):
            names = list(self._call(self._placeholders()))
        if unknown := sorted(settings.scales.keys() - names):
            raise plugins.PluginError(f"rewards.scales: {self._name} has no term {unknown[0]!r}, only {names}")
        self._scales = {name: settings.scales.get(name, 1.0) for name in names}
        digest = hashlib.sha256(json.dumps([code, self._scales], sort_keys=True).encode()).hexdigest()
        self.identity = f"{self._name}@{digest[:16]}"
        self._recent = np.empty((len(names), 0))
        self.failures, self.problem = 0, ""

    @property
    def means(self) -> dict[str, float]:
        """Of each scaled term, over the newest steps."""
        return dict(zip(self._scales, self._recent.mean(1).tolist(), strict=True)) if self._recent.size else {}

    def rewards(self, steps: Steps, newest: bool) -> NDArray[np.float64]:
        """Only the `newest` steps count towards `means` and `failures`."""
        with np.errstate(all="ignore"):
            terms = self._terms(steps)
            rewards: NDArray[np.float64] = sum(terms[1:], terms[0])
        bad = ~(np.abs(rewards) <= MAX_MAGNITUDE)
        if newest:
            self._recent = np.hstack([self._recent, terms[:, ~bad]])[:, -_RECENT_STEPS:]
            self.failures += int(bad.sum())
        if bad.any() and not self.problem:
            values = dict(zip(self._scales, terms[:, bad.argmax()].tolist(), strict=True))
            self.problem = f"expected terms that are {FINITE}, got {values}"
        return np.where(bad, np.nan, rewards)

    def _terms(self, steps: Steps) -> NDArray[np.float64]:
        try:
            terms = self._call(steps)
            if terms.keys() != self._scales.keys():
                raise ValueError(f"expected the terms {list(self._scales)} every time, got {list(terms)}")
            return np.stack([terms[name] * scale for name, scale in self._scales.items()])
        except Exception as error:
            self.problem = plugins.describe(error, self._name)
        # Halving finds the steps at fault, so that what is left out does not depend on how steps arrived.
        if len(steps) == 1:
            return np.full((len(self._scales), 1), np.nan)
        return np.hstack([self._terms(half) for half in np.array_split(steps, 2)])

    def _call(self, steps: Steps) -> dict[str, NDArray[np.float64]]:
        before, after = (self._observation(steps, field) for field in ("observation", "next_observation"))
        action, ends = _widened(column(steps, "applied")), (steps["terminated"] != 0, steps["truncated"] != 0)
        with np.errstate(all="ignore"):
            terms = self._function(RawSteps(before, action, column(steps, "reward"), after, *ends))
        if not (isinstance(terms, Mapping) and 1 <= len(terms) <= MAX_TERMS and all(type(key) is str for key in terms)):
            raise TypeError(f"expected a dict of 1 to {MAX_TERMS} named terms, got {type(terms).__name__}")
        arrays = {name: np.asarray(term, np.float64) for name, term in terms.items()}
        for name, term in arrays.items():
            if term.shape != (len(steps),):
                raise ValueError(f"term {name!r}: expected one value for each step, {(len(steps),)}, got {term.shape}")
        return arrays

    def _observation(self, steps: Steps, field: str) -> Any:
        parts = [
            part if space.image_shape else _widened(part)
            for space, part in zip(self._spaces.observation, observations(steps, field), strict=True)
        ]
        return dict(zip(self._spaces.input_names, parts, strict=True)) if self._spaces.is_dict else parts[0]

    def _placeholders(self) -> Steps:
        steps = np.zeros(3, step_dtype(self._spaces))
        steps["applied"] = 0 if self._spaces.discrete else bounds_of(self._spaces.action).middle
        return steps


def _widened(values: NDArray[Any]) -> NDArray[Any]:
    """So that a difference of unsigned values does not wrap round, nor a square overflow."""
    narrow = values.dtype.kind != "b" and values.dtype.itemsize < 8
    return values.astype(np.float64 if values.dtype.kind == "f" else np.int64) if narrow else values
