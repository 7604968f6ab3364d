"""What a policy observes and how it acts, as it travels in manifests and checkpoints."""

import math
from typing import Literal

from msgspec import Struct

from headrace_schemas.errors import HeadraceError

# One step holds two observations and must fit in one Kafka message.
MAX_OBSERVATION_VALUES = 100_000
MAX_ACTIONS = 10_000


class Space(Struct, frozen=True):
    """One array or choice. `key` is its name in a Dict observation."""

    type: Literal["box", "discrete", "multi_binary"]
    dtype: str
    shape: tuple[int, ...] = ()
    n: int = 0
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    key: str | None = None

    def __str__(self) -> str:
        return f"discrete({self.n})" if self.type == "discrete" else f"{self.type}{list(self.shape)}"


class Spaces(Struct, frozen=True):
    """A loop's observation (several entries for a Dict) and action."""

    observation: tuple[Space, ...]
    action: Space
    masked: bool = False

    @classmethod
    def of(cls, observation_shape: tuple[int, ...], actions: int) -> "Spaces":
        """A float32 Box observation and a Discrete action."""
        spaces = cls((Space("box", "float32", observation_shape),), Space("discrete", "int32", n=actions))
        spaces.require_supported()
        return spaces

    @property
    def observation_shape(self) -> tuple[int, ...]:
        return self.observation[0].shape

    @property
    def observation_size(self) -> int:
        return math.prod(self.observation_shape)

    def require_supported(self) -> None:
        """The wire format can describe more than this release can act on or train."""
        kinds = [(space.type, space.dtype, space.key) for space in self.observation]
        if kinds != [("box", "float32", None)] or self.action.type != "discrete" or self.masked:
            raise HeadraceError(
                f"unsupported spaces ({self}): this release takes one box observation and a discrete action"
            )
        if min(self.observation_shape, default=1) < 1 or self.observation_size > MAX_OBSERVATION_VALUES:
            raise HeadraceError(
                f"observation: expected 1 to {MAX_OBSERVATION_VALUES:,} values, "
                f"got shape {list(self.observation_shape)}"
            )
        if not 2 <= self.action.n <= MAX_ACTIONS:
            raise HeadraceError(f"action: expected 2 to {MAX_ACTIONS:,} choices, got {self.action.n}")

    def __str__(self) -> str:
        observation = ", ".join(map(str, self.observation))
        return f"observation {observation}, {'masked ' if self.masked else ''}action {self.action}"
