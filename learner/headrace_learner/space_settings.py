"""The `[spaces]` section of `headrace.toml`."""

import math
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from headrace_learner.section import Section
from headrace_schemas.errors import HeadraceError
from headrace_schemas.spaces import MAX_ACTION_VALUES, Space, Spaces

_KEYS = {
    "box": {"shape", "dtype", "low", "high"},
    "discrete": {"n"},
    "multi_binary": {"n", "shape"},
    "dict": {"spaces"},
}


class SpaceSettings(Section):
    type: Literal["box", "discrete", "multi_binary", "dict"]
    shape: tuple[PositiveInt, ...] | None = None
    dtype: str | None = None
    n: PositiveInt | None = None
    low: Any = None
    high: Any = None
    spaces: "dict[str, SpaceSettings] | None" = None

    @model_validator(mode="before")
    @classmethod
    def _starts_at_zero(cls, given: Any) -> Any:
        if isinstance(given, dict) and "start" in given:
            raise ValueError("start is not supported: a discrete value counts from 0")
        return given

    @model_validator(mode="after")
    def _complete(self) -> Self:
        given = {key for key, value in self if value is not None and key != "type"}
        if extra := given - _KEYS[self.type]:
            raise ValueError(f"a {self.type} takes {', '.join(sorted(_KEYS[self.type]))}, not {min(extra)}")
        if not (given - {"dtype", "low", "high"} or self._bounds_shape()):
            needed = {"box": "shape, or lists in low and high", "dict": "spaces"}.get(self.type, "n")
            raise ValueError(f"a {self.type} needs {needed}")
        if given == {"n", "shape"}:
            raise ValueError("give either n or shape")
        return self

    def observed(self, key: str | None = None) -> list[Space]:
        if self.type == "dict" and key is not None:
            raise HeadraceError(f"observation[{key!r}]: a dict inside a dict is not supported")
        if self.type == "dict":
            return [space for name, part in (self.spaces or {}).items() for space in part.observed(name)]
        if self.type == "discrete":
            return [Space.discrete(self.n or 0, key)]
        if self.type == "multi_binary":
            return [Space("multi_binary", "int8", self.shape or (self.n or 0,), key=key)]
        shape = self._bounds_shape() if self.shape is None else self.shape
        return [Space("box", self.dtype or "float32", shape, key=key)]

    def acted(self) -> Space:
        if self.type not in ("box", "discrete"):
            raise HeadraceError(f"action: a {self.type} is not supported; use a box or a discrete one")
        if self.type == "discrete":
            return self.observed()[0]
        if self.low is None or self.high is None:
            raise HeadraceError("action: a box needs low and high")
        import numpy as np

        shape = (self._bounds_shape() if self.shape is None else self.shape) or (1,)
        if math.prod(shape) > MAX_ACTION_VALUES:
            raise HeadraceError(f"action: expected at most {MAX_ACTION_VALUES:,} values, got shape {list(shape)}")
        try:
            low, high = (np.broadcast_to(np.array(bound, float), shape).ravel() for bound in (self.low, self.high))
        except (TypeError, ValueError):
            raise HeadraceError(f"action: expected numbers in low and high that fit shape {list(shape)}") from None
        return Space("box", self.dtype or "float32", shape, low=tuple(low.tolist()), high=tuple(high.tolist()))

    def _bounds_shape(self) -> tuple[int, ...]:
        bound, shape = self.low if isinstance(self.low, list) else self.high, []
        while isinstance(bound, list):
            shape.append(len(bound))
            bound = bound[0] if bound else None
        return tuple(shape)


class SpacesSettings(Section):
    env: str | None = Field(default=None, examples=["CartPole-v1"])
    """A Gymnasium id. It stands for `observation` and `action`, and marks the loop as a simulation."""
    observation: SpaceSettings | None = Field(default=None, examples=[{"type": "box", "shape": [4]}])
    """What the policy sees: a `box`, `discrete`, `multi_binary`, or a `dict` of those."""
    action: SpaceSettings | None = Field(default=None, examples=[{"type": "discrete", "n": 2}])
    """What the policy chooses from: `discrete`, or a `box` with `low` and `high`."""

    @field_validator("action", mode="before")
    @classmethod
    def _one_value_by_default(cls, given: Any, _: ValidationInfo) -> Any:
        bare = isinstance(given, dict) and given.get("type") == "box" and given.get("shape") is None
        listed = bare and any(isinstance(given.get(bound), list) for bound in ("low", "high"))
        return given | {"shape": [1]} if bare and not listed else given

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        given = (self.env is not None, self.observation is not None, self.action is not None)
        if given not in ((True, False, False), (False, True, True)):
            raise ValueError("give either env, or both observation and action")
        if self.env is None:
            try:
                self.resolve()
            except HeadraceError as error:
                raise ValueError(str(error)) from None
        return self

    def resolve(self) -> Spaces:
        if self.observation and self.action:
            return Spaces.checked(self.observation.observed(), self.action.acted())
        from headrace_agents.environments import spaces_of  # Gymnasium is slow to import.

        return spaces_of(str(self.env))
