"""Fills in a decision's row. Until it is complete, it lacks its next observation."""

import struct

import numpy as np

from headrace_schemas.errors import MalformedError
from headrace_schemas.plain import plain_action
from headrace_schemas.spaces import Spaces
from headrace_schemas.steps import MAX_MAGNITUDE, action_dtype, action_rule, mask_bytes, observation_dtype, step_dtype

_DOUBLE, _LONG = struct.Struct("<d"), struct.Struct("<q")


class Rows:
    def __init__(self, spaces: Spaces) -> None:
        self._action, dtype = spaces.action, step_dtype(spaces)
        self._action_dtype = action_dtype(spaces)
        self._at = {name: field[1] for name, field in (dtype.fields or {}).items()}
        self._mask_bytes, self.observation_bytes = mask_bytes(spaces), observation_dtype(spaces).itemsize
        self.step_bytes = dtype.itemsize - self.observation_bytes

    def time(self, step: bytes) -> int:
        time: int = _LONG.unpack_from(step, self._at["event_time"])[0]
        return time

    def segment(self, step: bytes) -> bytes:
        """Until a step is stitched, its index names the segment for which its arm was drawn."""
        return step[self._at["index"] : self._at["event_time"]]

    def action(self, step: bytes) -> bytes:
        return step[self._at["action"] : self._at["applied"]]

    def observation(self, step: bytes) -> bytes:
        return step[-self.observation_bytes :]

    def pack_action(self, action: int | list[float]) -> bytes:
        """Raises `MalformedError` if it is of the wrong kind or size, or out of range."""
        listed = [float(action)] if isinstance(action, int) and self._action.type != "discrete" else action
        packed = plain_action("applied", listed, self._action)
        expected, valid = action_rule(self._action, np.frombuffer(packed, self._action_dtype))
        if not valid.all():
            raise MalformedError(f"applied: expected {expected}, got {str(action)[:200]}")
        return packed

    def at_time(self, step: bytes, time: int) -> bytes:
        return self._with(step, "event_time", _LONG.pack(time))

    def rewarded(self, step: bytes, reward: float, applied: bytes | None) -> bytes:
        """A sum beyond what the learner takes is held at the limit."""
        step = self._with(step, "reward", _DOUBLE.pack(max(-MAX_MAGNITUDE, min(reward, MAX_MAGNITUDE))))
        return step if applied is None else self._with(step, "applied", applied)

    def continued(self, step: bytes, index: int, following: bytes, truncated: bool) -> bytes:
        if self._mask_bytes:
            step = self._with(step, "next_mask", following[self._at["mask"] : self._at["next_mask"]])
        return self.ended(step, index, self.observation(following), False, truncated)

    def ended(self, step: bytes, index: int, observation: bytes, terminated: bool, truncated: bool) -> bytes:
        """With no observation, the step's own stands in."""
        step = self._with(self._with(step, "index", _LONG.pack(index)), "terminated", bytes([terminated, truncated]))
        return step + (observation or self.observation(step))

    def _with(self, step: bytes, field: str, data: bytes) -> bytes:
        start = self._at[field]
        return step[:start] + data + step[start + len(data) :]
