"""Checks on what callers pass in. Each error names the field, what was expected and what came."""

import math
import operator
import reprlib
import threading
from contextlib import suppress
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from headrace_schemas.errors import HeadraceError
from headrace_schemas.steps import FINITE, MAX_MAGNITUDE

MAX_NAME_CHARACTERS = 200
# Anything less is 0 in float32.
_LEAST_PROBABILITY = 1e-45
_MOST_DENSITY = 1e38
# `float` would take these.
_NOT_NUMBERS = (str, bytes, bytearray, np.complexfloating)


class InputError(HeadraceError, ValueError):
    """A call was refused. Nothing was recorded, and the episode is as it was."""


def refuse(field: str, expected: str, value: object) -> InputError:
    return InputError(f"{field}: expected {expected}, got {reprlib.repr(value)}")


def array(field: str, value: object, shape: tuple[int, ...] | None, kinds: str = "fiub") -> NDArray[Any]:
    """`kinds` are numpy's letters for the types allowed. With no `shape`, any will do."""
    try:
        values = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        values = None
    if values is None or values.dtype.kind not in kinds:
        raise refuse(
            field, ("numbers" if "f" in kinds else "integers") + ("" if shape is None else f" of shape {shape}"), value
        )
    if values.shape == shape or shape is None:
        return values
    if (*values.shape, 1) == shape:  # A bare number, where a list of one is expected.
        return values.reshape(shape)
    raise InputError(f"{field}: expected shape {shape}, got shape {values.shape}")


def require_all(field: str, values: NDArray[Any], valid: NDArray[np.bool_], expected: str) -> None:
    if not valid.all():
        where = np.unravel_index(valid.argmin(), valid.shape)
        raise InputError(f"{field}: expected {expected}, got {values[where]} at {list(map(int, where))}")


def reward(value: object) -> float:
    number = value if type(value) is float else _number(value)
    if not -MAX_MAGNITUDE <= number <= MAX_MAGNITUDE:
        raise refuse("reward", f"one number that is {FINITE}", value)
    return number


def rewards(value: object, count: int) -> NDArray[np.float64]:
    values = array("rewards", value, (count,)).astype(np.float64, copy=False)
    require_all("rewards", values, np.abs(values) <= MAX_MAGNITUDE, f"values that are {FINITE}")
    return values


def probability(value: object, discrete: bool) -> float:
    """For a Box action it is a density, which can be above 1."""
    if value is None:
        return math.nan
    most = 1 if discrete else _MOST_DENSITY
    if not _LEAST_PROBABILITY <= (number := _number(value)) <= most:
        raise refuse("probability", f"None, or a number above 0 and at most {most:g}", value)
    return number


def name(field: str, value: Any) -> str:
    """A whole number, such as an order's, stands for its digits."""
    text = value
    whole = isinstance(value, int | np.integer) and not isinstance(value, bool) and abs(int(value)) < 10**199
    if whole or isinstance(value, UUID):
        text = str(value)
    if not (isinstance(text, str) and text.isprintable() and 0 < len(text) <= MAX_NAME_CHARACTERS):
        raise refuse(field, f"1 to {MAX_NAME_CHARACTERS} printable characters, or a whole number", value)
    return str(text)


def length(field: str, value: Any) -> int:
    with suppress(TypeError):
        if len(value):
            return len(value)
    raise refuse(field, "a sequence of one or more", value)


def probabilities(value: object, count: int, discrete: bool) -> NDArray[Any] | float:
    if value is None:
        return math.nan
    values, most = array("probabilities", value, (count,)), 1 if discrete else _MOST_DENSITY
    valid = (values >= _LEAST_PROBABILITY) & (values > 0) & (values <= most)
    require_all("probabilities", values, valid, f"numbers above 0 and at most {most:g}")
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
