"""A plain `Transition` as a row."""

import hashlib
import math
import struct
from operator import itemgetter
from typing import Any

import numpy as np

from headrace_schemas.errors import MalformedError
from headrace_schemas.spaces import Space, Spaces, field_name
from headrace_schemas.steps import ARMS, SCALARS, mask_bytes, pack_masks, pack_scalars

_pack_int = struct.Struct("<i").pack
_scalars_in = itemgetter(*SCALARS)
_FLOAT_CODES = {"float32": "f", "float64": "d"}


def episode_number(name: str) -> int:
    """The 64-bit number under which an episode with a text id is stored."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little", signed=True)


def plain_row(record: dict[str, Any], spaces: Spaces) -> bytes:
    values = record | {
        "episode": episode_number(record["episode"]),
        "arm": ARMS.index(record["arm"]),
        "probability": math.nan if record["probability"] is None else record["probability"],
    }
    action = plain_action("action", record["action"], spaces.action)
    return b"".join(
        [
            pack_scalars(*_scalars_in(values)),
            action,
            action if record["applied"] is None else plain_action("applied", record["applied"], spaces.action),
            _mask("mask", record, spaces),
            _mask("next_mask", record, spaces),
            _observation("observation", record["observation"], spaces),
            _observation("next_observation", record["next_observation"], spaces),
        ]
    )


def plain_action(field: str, value: Any, action: Space) -> bytes:
    if action.type != "discrete":
        return _array(field, value, action)
    try:
        return _pack_int(value)
    except struct.error:
        raise MalformedError(f"{field}: expected one 32-bit integer, got {str(value)[:200]}") from None


def _mask(field: str, record: dict[str, Any], spaces: Spaces) -> bytes:
    if (allowed := record[field]) is None:
        return bytes(mask_bytes(spaces))
    if not spaces.discrete:
        raise MalformedError(f"{field}: expected null, since only discrete actions have masks")
    if len(allowed) != spaces.action.n:
        raise MalformedError(f"{field}: expected {spaces.action.n} flags, got {len(allowed)}")
    if not any(allowed) and not (field == "next_mask" and (record["terminated"] or record["truncated"])):
        raise MalformedError(f"{field}: expected at least one allowed action, got none")
    return pack_masks(np.array(allowed)).tobytes()


def _observation(field: str, value: Any, spaces: Spaces) -> bytes:
    if not spaces.is_dict:
        return _array(field, value, spaces.observation[0])
    if not isinstance(value, dict) or sorted(value) != spaces.input_names:
        got = sorted(value) if isinstance(value, dict) else "no map"
        raise MalformedError(f"{field}: expected a map of {str(spaces.input_names)[:200]}, got {str(got)[:200]}")
    return b"".join([_array(field_name(field, space), value[space.key], space) for space in spaces.observation])


def _array(field: str, value: Any, space: Space) -> bytes:
    if isinstance(value, bytes) and len(value) == space.size * np.dtype(space.dtype).itemsize:
        return value
    if not isinstance(value, list) or len(value) != space.size:
        got = f"{len(value)} bytes" if isinstance(value, bytes) else len(value) if isinstance(value, list) else value
        raise MalformedError(f"{field}: expected an array of {space.size} numbers, got {str(got)[:200]}")
    if code := _FLOAT_CODES.get(space.dtype):
        try:
            return struct.pack(f"<{len(value)}{code}", *value)
        except OverflowError:
            pass
    with np.errstate(over="ignore", invalid="ignore"):  # Too large a float becomes infinite, and is rejected as such.
        array = np.array(value).astype(space.dtype)
    if array.dtype.kind != "f" and (array != value).any():
        raise MalformedError(
            f"{field}: expected values that {space.dtype} holds, got {value[(array != value).argmax()]}"
        )
    return array.tobytes()
