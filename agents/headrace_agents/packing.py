"""Checks callers' observations, actions and masks against a loop's spaces, and gives their bytes in a row."""

import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace_agents import checks
from headrace_agents.checks import InputError
from headrace_schemas.spaces import Space, Spaces, field_name
from headrace_schemas.steps import (
    MAX_MAGNITUDE,
    action_dtype,
    action_rule,
    mask_bytes,
    observation_dtype,
    observation_rule,
    pack_masks,
)

Observation: TypeAlias = ArrayLike | Mapping[str, ArrayLike]

_MAX_SQUARE = MAX_MAGNITUDE**2
# Up to this many values are checked faster as bytes than by numpy.
_FEW = 512


@cache
def _doubtful_tops(dtype: str) -> bytes:
    """A table for `translate`: 0x80 for each top byte with which a float can be out of bounds, and else 0."""
    largest = np.full((256, np.dtype(dtype).itemsize), 0xFF, np.uint8)
    largest[:, -1] = np.arange(256)
    with np.errstate(invalid="ignore"):
        rule = observation_rule(Space("box", dtype), largest.view(dtype))
    assert rule
    return bytes(0 if valid else 0x80 for valid in rule[1].ravel())


class _Part:
    """One array of an observation."""

    def __init__(self, space: Space) -> None:
        self.space, self._dtype, self._shape = space, np.dtype(space.dtype), space.shape
        self._real = space.type == "box" and space.dtype in ("float32", "float64")
        self._doubtful = _doubtful_tops(space.dtype) if self._real and space.size <= _FEW else None
        self._tops = slice(self._dtype.itemsize - 1, None, self._dtype.itemsize)
        bare = self._real and space.shape in ((), (1,))
        self._pack_float = struct.Struct("<" + self._dtype.char).pack if bare else None

    def pack(self, field: str, value: object) -> bytes:
        """A copy, since environments often reuse their buffer. What is plainly sound is spared `pack_checked`."""
        if type(value) is np.ndarray:
            if self._doubtful and value.dtype is self._dtype and value.shape == self._shape:
                data = value.tobytes()
                if data[self._tops].translate(self._doubtful).isascii():
                    return data
        elif type(value) is float:
            if self._pack_float and -MAX_MAGNITUDE <= value <= MAX_MAGNITUDE:
                return self._pack_float(value)
        elif type(value) is int and 0 <= value < self.space.n and self.space.type == "discrete":
            return value.to_bytes(self._dtype.itemsize, "little")
        return self.pack_checked(field, value)

    def pack_checked(self, field: str, value: object, count: tuple[int, ...] = ()) -> bytes:
        values = checks.array(field, value, count + self._shape)
        if self._real:
            if values.dtype is not self._dtype:
                values = values.astype(np.float64, copy=False)
            # One dot product clears nearly every input, at a third of the cost of comparing each value.
            if np.vdot(values, values) <= _MAX_SQUARE:
                return values.astype(self._dtype, copy=False).tobytes()
        if rule := observation_rule(self.space, values):
            checks.require_all(field, values, rule[1], rule[0])
        with np.errstate(invalid="ignore"):
            converted = values.astype(self._dtype, copy=False)
        if converted is not values and self._dtype.kind != "f":
            checks.require_all(field, values, converted == values, f"whole numbers that {self._dtype} holds")
        return converted.tobytes()

    def pack_unsound(self, field: str, value: object) -> bytes:
        """Lets through what a failed sensor gives: NaN, None, or a value past all bounds."""
        missing = value is None or (isinstance(value, float) and not self._shape and value != value)
        if missing and (self.space.type != "box" or self._dtype.kind == "f"):
            return np.full(self._shape, np.nan if self._dtype.kind == "f" else -1, self._dtype).tobytes()
        if self._dtype.kind != "f":
            return self.pack(field, value)
        with suppress(TypeError, ValueError, OverflowError):
            if (values := np.asarray(value)).dtype == object:
                value = values.astype(np.float64)
        with np.errstate(over="ignore"):
            return checks.array(field, value, self._shape).astype(self._dtype).tobytes()


class Packer:
    def __init__(self, spaces: Spaces) -> None:
        self.spaces, self._action, self._choices = spaces, spaces.action, spaces.action.n
        self._parts = {space.key: _Part(space) for space in spaces.observation}
        self._whole = self._parts.get(None)
        self._named = [(key, field_name("observation", part.space), part) for key, part in self._parts.items()]
        self.no_mask = bytes(mask_bytes(spaces))

    def observation(self, value: Any, pack: Callable[[_Part, str, object], bytes] = _Part.pack) -> bytes:
        if self._whole:
            return pack(self._whole, "observation", value)
        self._require_keys("observation", value)
        return b"".join([pack(part, name, value[key]) for key, name, part in self._named])

    def reading(self, value: Any) -> tuple[bytes, bool]:
        """An observation that may come from a failed sensor, and whether it is sound."""
        try:
            return self.observation(value), True
        except InputError:
            return self.observation(value, _Part.pack_unsound), False

    def unpack(self, packed: bytes) -> Any:
        [value] = np.frombuffer(packed, observation_dtype(self.spaces)).copy()
        return value if self._whole else {key: value[key] for key in self._parts}

    def observations(self, values: Any, count: int) -> bytes:
        """For a Dict, either a list of dicts or a dict of arrays."""
        if self._whole:
            return self._whole.pack_checked("observations", values, (count,))
        if isinstance(values, Sequence) and len(values) == count:
            return b"".join(map(self.observation, values))
        self._require_keys("observations", values)
        joined = np.empty(count, observation_dtype(self.spaces))
        for space in self.spaces.observation:
            part = self._parts[space.key]
            data = part.pack_checked(field_name("observations", space), values[space.key], (count,))
            joined[str(space.key)] = np.frombuffer(data, space.dtype).reshape(count, *space.shape)
        return joined.tobytes()

    def action(self, field: str, value: Any) -> bytes:
        if not self._choices:
            return self._box_actions(field, value, ()).tobytes()
        try:
            if 0 <= (number := operator.index(value)) < self._choices:
                return number.to_bytes(4, "little")
        except TypeError:
            pass
        raise checks.refuse(field, f"an integer from 0 to {self._choices - 1}", value)

    def actions(self, value: object, count: int) -> NDArray[Any]:
        if not self._choices:
            return self._box_actions("actions", value, (count,))
        values = checks.array("actions", value, (count,), kinds="iub")
        expected, valid = action_rule(self._action, values)
        checks.require_all("actions", values, valid, f"integers from {expected}")
        return values

    def mask(self, field: str, value: object, ended: bool = False) -> bytes:
        """Only where an episode has `ended` may there be no action left."""
        return self.no_mask if value is None else pack_masks(self.allowed(field, value, (), ended)).tobytes()

    def allowed(self, field: str, value: object, count: tuple[int, ...], ended: bool = False) -> NDArray[np.bool_]:
        if not self._choices:
            raise checks.refuse(field, "None, since only discrete actions have masks", value)
        values = checks.array(field, value, (*count, self._choices))
        if (allowed := values.astype(np.bool_, copy=False)) is not values:
            checks.require_all(field, values, allowed == values, "True or 1 for allowed, and False or 0 for masked")
        if not (ended or allowed.any(axis=-1).all()):
            raise InputError(f"{field}: expected at least one allowed action, got all {self._choices} masked")
        return allowed

    def _box_actions(self, field: str, value: object, count: tuple[int, ...]) -> NDArray[Any]:
        given = checks.array(field, value, count + self._action.shape)
        with np.errstate(over="ignore"):
            values = given.astype(action_dtype(self.spaces).base, copy=False)
        expected, valid = action_rule(self._action, values)
        checks.require_all(field, given, valid, expected)
        return values

    def _require_keys(self, field: str, value: object) -> None:
        if not isinstance(value, Mapping):
            raise checks.refuse(field, f"a dict with the keys {str(list(self._parts))[:200]}", value)
        if value.keys() != self._parts.keys():
            missing, extra = self._parts.keys() - value.keys(), value.keys() - self._parts.keys()
            got = f"no {min(map(repr, missing))}" if missing else f"also {min(map(repr, extra))}"
            raise InputError(f"{field}: expected the keys {str(list(self._parts))[:200]}, got {got}")
