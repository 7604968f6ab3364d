"""Checks on what callers pass in. Each error names the field, what was expected and what came."""

import math
import operator
import reprlib
import threading
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace_schemas.errors import HeadraceError
from headrace_schemas.steps import MAX_MAGNITUDE

_FLOAT32 = np.dtype("<f4")
_FINITE = f"finite and within ±{MAX_MAGNITUDE:g}"
_MAX_SQUARE = MAX_MAGNITUDE**2
# Anything less is 0 in float32.
_LEAST_PROBABILITY = 1e-45
# `float` would take these.
_NOT_NUMBERS = (str, bytes, bytearray, np.complexfloating)


class InputError(HeadraceError, ValueError):
    """A call was refused. Nothing was recorded, and the episode is as it was."""


def refuse(field: str, expected: str, value: object) -> InputError:
    return InputError(f"{field}: expected {expected}, got {reprlib.repr(value)}")


def array(field: str, value: object, shape: tuple[int, ...], kinds: str = "fiub") -> NDArray[Any]:
    """`kinds` are numpy's letters for the types allowed."""
    try:
        values = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        values = None
    if values is None or values.dtype.kind not in kinds:
        raise refuse(field, f"{'numbers' if 'f' in kinds else 'integers'} of shape {shape}", value)
    if values.shape != shape:
        raise InputError(f"{field}: expected shape {shape}, got shape {values.shape}")
    return values


def finite_array(field: str, value: object, shape: tuple[int, ...]) -> NDArray[Any]:
    values = array(field, value, shape)
    if values.dtype is not _FLOAT32:
        values = values.astype(np.float64, copy=False)
    # One dot product clears nearly every input, at a third of the cost of comparing each value.
    if not np.vdot(values, values) <= _MAX_SQUARE:
        require_all(field, values, np.abs(values) <= MAX_MAGNITUDE, f"values that are {_FINITE}")
    return values


def require_all(field: str, values: NDArray[Any], valid: NDArray[np.bool_], expected: str) -> None:
    if not valid.all():
        where = np.unravel_index(valid.argmin(), valid.shape)
        raise InputError(f"{field}: expected {expected}, got {values[where]} at {list(map(int, where))}")


def observation(value: object, shape: tuple[int, ...], field: str = "observation") -> bytes:
    """A copy, since environments often reuse their buffer."""
    return finite_array(field, value, shape).astype(_FLOAT32, copy=False).tobytes()


def reward(value: object) -> float:
    number = value if type(value) is float else _number(value)
    if not -MAX_MAGNITUDE <= number <= MAX_MAGNITUDE:
        raise refuse("reward", f"one number that is {_FINITE}", value)
    return number


def probability(value: object) -> float:
    if value is None:
        return math.nan
    if not _LEAST_PROBABILITY <= (number := _number(value)) <= 1:
        raise refuse("probability", "None, or a number above 0 and at most 1", value)
    return number


def action(field: str, value: Any, choices: int) -> int:
    try:
        if 0 <= (number := operator.index(value)) < choices:
            return number
    except TypeError:
        pass
    raise refuse(field, f"an integer from 0 to {choices - 1}", value)


def length(field: str, value: Any) -> int:
    with suppress(TypeError):
        if len(value):
            return len(value)
    raise refuse(field, "a sequence of one or more", value)


def actions(value: object, count: int, choices: int) -> NDArray[Any]:
    values = array("actions", value, (count,), kinds="iub")
    require_all("actions", values, (values >= 0) & (values < choices), f"integers from 0 to {choices - 1}")
    return values


def probabilities(value: object, count: int) -> NDArray[Any] | float:
    if value is None:
        return math.nan
    values = array("probabilities", value, (count,))
    valid = (values >= _LEAST_PROBABILITY) & (values > 0) & (values <= 1)
    require_all("probabilities", values, valid, "numbers above 0 and at most 1")
    return values


def flag(field: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    if _number(value) not in (0, 1):
        raise refuse(field, "True or False", value)
    return bool(value)


def seconds(value: object) -> float:
    if not (number := _number(value)) >= 0:
        raise refuse("timeout_seconds", "a number that is 0 or more", value)
    return min(number, threading.TIMEOUT_MAX / 2)


def seed(value: Any) -> int | None:
    try:
        return None if value is None else operator.index(value)
    except TypeError:
        raise refuse("seed", "None or an integer", value) from None


def _number(value: Any) -> float:
    """NaN for anything but one number, which then fails the caller's range check."""
    if isinstance(value, _NOT_NUMBERS) or getattr(value, "ndim", 0) > 0:
        return math.nan
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
