"""What a policy observes and how it acts, as it travels in manifests and checkpoints."""

import math
from typing import Literal, Self

from msgspec import Struct

from headrace_schemas.errors import HeadraceError

# One step holds two observations and must fit in one Kafka message.
MAX_OBSERVATION_BYTES = 400_000
MAX_KEYS = 1000
MAX_ACTIONS = 10_000
MAX_ACTION_VALUES = 1000
MAX_CATEGORIES = 1_000_000

ITEM_BYTES = {
    "bool": 1,
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": bits // 8 for bits in (16, 32, 64)},
}
_FLOAT32_MAX = 3.4028234663852886e38
_MIN_IMAGE_SIDE = 6


class Space(Struct, frozen=True, cache_hash=True):
    """One array or choice. `key` is its name in a Dict observation."""

    type: Literal["box", "discrete", "multi_binary"]
    dtype: str
    shape: tuple[int, ...] = ()
    n: int = 0
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    key: str | None = None

    @classmethod
    def discrete(cls, n: int, key: str | None = None) -> Self:
        return cls("discrete", "int64", n=n, key=key)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channel_axis(self) -> int | None:
        """Of an image with three axes: the last, unless the first is shorter."""
        return None if len(self.shape) != 3 else 0 if self.shape[0] < self.shape[2] else 2

    @property
    def image_shape(self) -> tuple[int, int, int] | None:
        """(channels, height, width), if this is an image."""
        if (self.type, self.dtype) != ("box", "uint8") or len(self.shape) not in (2, 3):
            return None
        sides = list(self.shape)
        channels = 1 if self.channel_axis is None else sides.pop(self.channel_axis)
        return (channels, sides[0], sides[1]) if min(sides) >= _MIN_IMAGE_SIDE else None

    def __str__(self) -> str:
        text = f"discrete({self.n})" if self.type == "discrete" else f"{self.type}{list(self.shape)}"
        if self.type == "box" and self.dtype != "float32":
            text += f" of {self.dtype}"
        if self.low:
            text += f" from {_brief(self.low)} to {_brief(self.high)}"
        return text if self.key is None else f"{self.key}: {text}"


class Spaces(Struct, frozen=True, cache_hash=True):
    """A loop's observation (one entry for each key of a Dict, in sorted order) and action."""

    observation: tuple[Space, ...]
    action: Space

    @classmethod
    def checked(cls, observation: list[Space], action: Space) -> Self:
        spaces = cls(tuple(sorted(observation, key=lambda space: space.key or "")), action)
        spaces.require_supported()
        return spaces

    @classmethod
    def of(cls, observation_shape: tuple[int, ...], actions: int) -> Self:
        """A float32 Box observation and a Discrete action."""
        return cls.checked([Space("box", "float32", observation_shape)], Space.discrete(actions))

    @property
    def is_dict(self) -> bool:
        return self.observation[0].key is not None

    @property
    def discrete(self) -> bool:
        """Whether the action is."""
        return self.action.type == "discrete"

    @property
    def input_names(self) -> list[str]:
        """Of the ONNX model, one for each part of the observation."""
        return [space.key or "observation" for space in self.observation]

    def require_supported(self) -> None:
        keys = [space.key for space in self.observation]
        if keys != [None] and not (all(keys) and 0 < len(set(keys)) == len(keys) <= MAX_KEYS):
            raise HeadraceError(f"observation: a Dict needs 1 to {MAX_KEYS:,} keys, none of them empty")
        for space in self.observation:
            _require_observable(space)
        if (size := sum(space.size * ITEM_BYTES[space.dtype] for space in self.observation)) > MAX_OBSERVATION_BYTES:
            raise HeadraceError(f"observation: expected at most {MAX_OBSERVATION_BYTES:,} bytes, got {size:,}")
        if not self.discrete:
            _require_bounded(self.action)
        elif not 2 <= self.action.n <= MAX_ACTIONS:
            raise HeadraceError(f"action: expected 2 to {MAX_ACTIONS:,} choices, got {self.action.n}")

    def __str__(self) -> str:
        observation = ", ".join(map(str, self.observation))
        return f"observation {'{' + observation + '}' if self.is_dict else observation}, action {self.action}"


def field_name(field: str, space: Space) -> str:
    """How errors name one part of an observation."""
    return field if space.key is None else f"{field}[{space.key!r}]"


def _require_observable(space: Space) -> None:
    name = field_name("observation", space)
    if space.key in ("action", "mask"):
        raise HeadraceError(f"{name}: the exported model needs this name for itself; rename the key")
    if space.dtype not in ITEM_BYTES:
        raise HeadraceError(f"{name}: dtype {space.dtype} is not supported; use one of {', '.join(ITEM_BYTES)}")
    if min(space.shape, default=1) < 1:
        raise HeadraceError(f"{name}: expected at least one value, got shape {list(space.shape)}")
    if space.type == "discrete" and not 1 <= space.n <= MAX_CATEGORIES:
        raise HeadraceError(f"{name}: expected 1 to {MAX_CATEGORIES:,} choices, got {space.n}")


def _require_bounded(action: Space) -> None:
    if action.type != "box" or action.dtype not in ("float32", "float64"):
        raise HeadraceError(f"action: {action} is not supported; use a discrete one, or a box of float32 or float64")
    if not 1 <= action.size == len(action.low) == len(action.high) <= MAX_ACTION_VALUES:
        raise HeadraceError(f"action: expected 1 to {MAX_ACTION_VALUES:,} values with bounds, got {action}")
    for low, high in zip(action.low, action.high, strict=True):
        if not (math.isfinite(low) and math.isfinite(high) and low <= high):
            raise HeadraceError(f"action: expected finite bounds with low at most high, got {low} to {high}")
        largest = max(abs(low), abs(high))
        if action.dtype == "float32" and (largest > _FLOAT32_MAX or 0 < high - low < largest * 2**-16):
            raise HeadraceError(f"action: float32 cannot resolve the range {low} to {high}; use dtype float64")


def _brief(bounds: tuple[float, ...]) -> str:
    return repr(bounds[0]) if len(set(bounds)) == 1 else str(list(bounds))
