"""Steps as plain values, for people and for files."""

from typing import Any

import numpy as np

from headrace_schemas.spaces import Spaces
from headrace_schemas.steps import ARMS, MASKS, OBSERVATIONS, SCALARS, Steps, observations, unpack_masks


def readable_columns(steps: Steps, spaces: Spaces) -> dict[str, list[Any]]:
    columns = {name: steps[name].tolist() for name in (*SCALARS, "action", "applied")}
    for field in OBSERVATIONS:
        parts = [part.tolist() for part in observations(steps, field)]
        keyed = (dict(zip(spaces.input_names, values, strict=True)) for values in zip(*parts, strict=True))
        columns[field] = list(keyed) if spaces.is_dict else parts[0]
    for field in MASKS if spaces.discrete else ():
        given, columns[field] = np.flatnonzero(steps[field].any(1)), [None] * len(steps)
        for place, mask in zip(given, unpack_masks(steps[field][given], spaces.action.n).tolist(), strict=True):
            columns[field][place] = mask
    return columns | {
        # A 64-bit id does not survive JSON readers that use doubles.
        "episode": list(map(str, columns["episode"])),
        "arm": [ARMS[arm] if arm < len(ARMS) else str(arm) for arm in columns["arm"]],
        "probability": [None if value != value else value for value in columns["probability"]],
        **{name: (steps[name] != 0).tolist() for name in ("terminated", "truncated")},
    }


def rows_of(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def readable(steps: Steps, spaces: Spaces) -> list[dict[str, Any]]:
    return rows_of(readable_columns(steps, spaces))
