"""Steps in memory: one numpy structured array, a row per step, read by column."""

import struct
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headrace_schemas.actions import bounds_of
from headrace_schemas.spaces import ITEM_BYTES, Space, Spaces, field_name

Steps: TypeAlias = NDArray[np.void]

# Sums of squares of such values still fit in float32.
MAX_MAGNITUDE = 1e15
FINITE = f"finite and within ±{MAX_MAGNITUDE:g}"

# `compared` is the part of the live traffic that a canary measures its candidate against.
ARMS = ("live", "candidate", "baseline", "compared")
LIVE, CANDIDATE, BASELINE, COMPARED = range(len(ARMS))

# Name and `struct` code of each one-value field, in row order.
SCALARS = {
    "episode": "q",
    "index": "q",
    "event_time": "q",
    "version": "q",
    "rollout": "q",
    "reward": "d",
    "probability": "f",
    "exploration": "f",
    "arm": "B",
    "terminated": "B",
    "truncated": "B",
}
SCALAR_DTYPE = np.dtype([(name, "<" + code) for name, code in SCALARS.items()])
MASKS = ("mask", "next_mask")
OBSERVATIONS = ("observation", "next_observation")

# A row is these bytes, then those of the action, the applied action, the two masks and the two observations.
pack_scalars = struct.Struct("<" + "".join(SCALARS.values())).pack


def action_dtype(spaces: Spaces) -> np.dtype[Any]:
    return np.dtype("<i4") if spaces.discrete else np.dtype((spaces.action.dtype, spaces.action.shape))


def mask_bytes(spaces: Spaces) -> int:
    """A mask is a bit for each action, lowest first, set if it is allowed. With none set, no mask was given."""
    return -(-spaces.action.n // 8)


@cache
def observation_dtype(spaces: Spaces) -> np.dtype[Any]:
    """A Dict's parts lie end to end."""
    parts = [(space.key, np.dtype((space.dtype, space.shape))) for space in spaces.observation]
    return np.dtype(parts) if spaces.is_dict else parts[0][1]


@cache
def step_dtype(spaces: Spaces) -> np.dtype[np.void]:
    fields: list[tuple[Any, ...]] = list(SCALAR_DTYPE.descr)
    fields += [(name, action_dtype(spaces)) for name in ("action", "applied")]
    fields += [(name, "B", (mask_bytes(spaces),)) for name in MASKS if spaces.discrete]
    return np.dtype(fields + [(name, observation_dtype(spaces)) for name in OBSERVATIONS])


def opaque(rows: Steps, field: str) -> Steps:
    """A view of a column with one item for each row, which numpy copies several times faster than small arrays."""
    fields = rows.dtype.fields
    assert fields
    dtype, offset = fields[field][:2]
    return rows.getfield(_bytes_dtype(dtype.itemsize), offset)


@cache
def _bytes_dtype(size: int) -> np.dtype[np.void]:
    return np.dtype((np.void, size))


def scalars_of(steps: Steps) -> bytes:
    """Rows of `SCALAR_DTYPE`."""
    return steps.view(np.uint8).reshape(-1, steps.itemsize)[:, : SCALAR_DTYPE.itemsize].tobytes()


def column(rows: Steps, field: str) -> NDArray[Any]:
    """A contiguous copy."""
    return np.ndarray(len(rows), rows.dtype[field], opaque(rows, field).copy())


def observations(steps: Steps, field: str) -> list[NDArray[Any]]:
    """A contiguous copy of each part of `observation` or `next_observation`."""
    keys = steps.dtype[field].names
    return [column(steps[field], key) for key in keys] if keys else [column(steps, field)]


def pack_masks(allowed: NDArray[Any]) -> NDArray[np.uint8]:
    return np.packbits(allowed, axis=-1, bitorder="little")


def allows(mask: bytes, action: int) -> bool:
    return bool(int.from_bytes(mask, "little") >> action & 1)


def unpack_masks(packed: NDArray[np.uint8], choices: int) -> NDArray[np.bool_]:
    """Where no mask was given, every action is allowed."""
    allowed = np.unpackbits(packed, axis=-1, count=choices, bitorder="little").view(np.bool_)
    return np.array(allowed | ~allowed.any(axis=-1, keepdims=True))


def ends_episode(steps: Steps) -> NDArray[np.bool_]:
    return np.array(steps["terminated"] | steps["truncated"], np.bool_)


class Fault(NamedTuple):
    field: str
    expected: str
    rows: NDArray[np.intp]
    values: NDArray[Any]
    """The field in every row."""


def find_faults(steps: Steps, spaces: Spaces) -> Iterator[Fault]:
    """One for each rule that some rows break."""
    for field, values, expected, valid in _rules(steps, spaces):
        if not valid.all():
            yield Fault(field, expected, np.flatnonzero(~valid.reshape(len(steps), -1).all(axis=1)), values)


def observation_rule(space: Space, values: NDArray[Any]) -> tuple[str, NDArray[np.bool_]] | None:
    """What is expected of `values`, and which meet it; None if their dtype leaves no room for a fault."""
    if space.type == "discrete":
        return f"0 to {space.n - 1}", (values >= 0) & (values < space.n)
    if space.type == "multi_binary" or space.dtype == "bool":
        numbers = values.view(np.uint8) if values.dtype == np.bool_ else values
        return "0 or 1", (numbers == 0) | (numbers == 1)
    if space.dtype.startswith("float"):
        limit = 65504.0 if space.dtype == "float16" else MAX_MAGNITUDE
        return f"finite values within ±{limit:g}", np.abs(values) <= limit
    return None


def action_rule(action: Space, values: NDArray[Any]) -> tuple[str, NDArray[np.bool_]]:
    if action.type == "discrete":
        return f"0 to {action.n - 1}", (values >= 0) & (values < action.n)
    bounds = bounds_of(action)
    return f"values in {action}"[:200], (values >= bounds.low) & (values <= bounds.high)


def _rules(steps: Steps, spaces: Spaces) -> Iterator[tuple[str, NDArray[Any], str, NDArray[np.bool_]]]:
    for field in OBSERVATIONS:
        if spaces.is_dict and _sound_dicts(steps, field, spaces):
            continue
        for space, values in zip(spaces.observation, observations(steps, field), strict=True):
            if rule := observation_rule(space, values):
                yield field_name(field, space), values, *rule
    reward, probability, exploration = steps["reward"], steps["probability"], steps["exploration"]
    yield "reward", reward, f"finite values within ±{MAX_MAGNITUDE:g}", np.abs(reward) <= MAX_MAGNITUDE
    for field in ("action", "applied"):
        yield field, steps[field], *action_rule(spaces.action, steps[field])
    for field in ("terminated", "truncated"):
        yield field, steps[field], "0 or 1", steps[field] <= 1
    # NaN stands for an unknown probability, and passes.
    if spaces.discrete:
        yield "probability", probability, "above 0 and at most 1", ~((probability <= 0) | (probability > 1))
        yield from _mask_rules(steps, spaces.action.n)
    else:
        yield "probability", probability, "a finite density above 0", ~((probability <= 0) | np.isinf(probability))
    yield "exploration", exploration, "0 to 1", (exploration >= 0) & (exploration <= 1)
    yield "index", steps["index"], "0 or more", steps["index"] >= 0
    yield "arm", steps["arm"], f"0 to {len(ARMS) - 1}", steps["arm"] < len(ARMS)


def _sound_dicts(steps: Steps, field: str, spaces: Spaces) -> bool:
    """All keys that share a rule are checked at once. Only a fault is worth a look at each key."""
    data = opaque(steps, field).copy().view(np.uint8).reshape(len(steps), steps.dtype[field].itemsize)
    rules = (observation_rule(kind, data.take(places, axis=1).view(kind.dtype)) for kind, places in _kinds(spaces))
    return all(rule[1].all() for rule in rules if rule)


@cache
def _kinds(spaces: Spaces) -> list[tuple[Space, NDArray[np.intp]]]:
    """Each kind of value that has a rule, with the places of its bytes in an observation."""
    places: dict[Space, list[int]] = {}
    end = 0
    for space in spaces.observation:
        start, end = end, end + space.size * ITEM_BYTES[space.dtype]
        if observation_rule(space, np.zeros(1, space.dtype)):
            places.setdefault(Space(space.type, space.dtype, n=space.n), []).extend(range(start, end))
    return [(kind, np.array(own)) for kind, own in places.items()]


def _mask_rules(steps: Steps, choices: int) -> Iterator[tuple[str, NDArray[Any], str, NDArray[np.bool_]]]:
    for field in MASKS:
        if choices % 8:
            yield field, steps[field], f"no bit past the first {choices}", steps[field][:, -1] < 1 << choices % 8
    if steps["mask"].any():
        allowed = unpack_masks(steps["mask"], choices)[np.arange(len(steps)), steps["action"] % choices]
        yield "action", steps["action"], "one that the mask allows", allowed
