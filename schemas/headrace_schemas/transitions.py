"""Steps on the wire: `TransitionBatch` and `Transition` to and from rows."""

import hashlib
import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace_schemas.errors import MalformedError
from headrace_schemas.framing import frame, unframe
from headrace_schemas.spaces import Spaces
from headrace_schemas.steps import ARMS, SCALARS, Steps, opaque, pack_scalars, step_dtype

# Kafka's default limit, and a batch size that leaves room for framing under it.
MAX_MESSAGE_BYTES = 1_048_588
BATCH_BYTES = 900_000

_COLUMNS = [name for name in SCALARS if name not in ("action", "applied")]


class Received(NamedTuple):
    """One decoded message. `rows` are laid out as `step_dtype` says, and their values are not yet checked."""

    producer_id: bytes
    sequence: int
    agent: str
    rows: bytes


def episode_number(name: str) -> int:
    """The 64-bit number under which an episode with a text id is stored."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little", signed=True)


class TransitionCodec:
    """Encodes and decodes the steps of one loop."""

    def __init__(self, spaces: Spaces) -> None:
        self.dtype = step_dtype(spaces)
        self._spaces = spaces
        self._steps_per_batch = max(1, BATCH_BYTES // self.dtype.itemsize)
        self._observation = {"key": None, "dtype": "float32", "shape": list(spaces.observation_shape)}
        self._action: dict[str, Any] = {"key": None, "dtype": "int32", "shape": []}

    def encode(self, steps: Steps, producer_id: bytes, first_sequence: int, agent: str) -> Iterator[tuple[bytes, int]]:
        """Yield as many `TransitionBatch` messages as the steps need, each with its step count."""
        # Columns are gathered once for all messages: each large numpy copy gives up the GIL,
        # and a busy application thread takes milliseconds to hand it back.
        columns = {name: steps[name].copy() for name in SCALARS}
        columns["observation"] = opaque(steps, "observation").copy()
        columns["next_step"] = self._next_steps(steps, columns["observation"])
        unmatched = np.flatnonzero(columns["next_step"] < 0)
        next_observations = opaque(steps, "next_observation")[unmatched]
        for sequence, start in enumerate(range(0, len(steps), self._steps_per_batch), first_sequence):
            count = min(self._steps_per_batch, len(steps) - start)
            data = {name: column[start : start + count].tobytes() for name, column in columns.items()}
            first, last = np.searchsorted(unmatched, [start, start + count])
            overridden = data["applied"] != data["action"]
            record = {
                "producer_id": producer_id,
                "sequence": sequence,
                "agent": agent,
                "count": count,
                **{name: data[name] for name in _COLUMNS},
                "observation": [self._observation | {"data": data["observation"]}],
                "next_observation": [self._observation | {"data": next_observations[first:last].tobytes()}],
                "next_step": data["next_step"],
                "mask": None,
                "next_mask": None,
                "action": self._action | {"data": data["action"]},
                "applied": self._action | {"data": data["applied"]} if overridden else None,
            }
            yield frame("TransitionBatch", record), count

    def _next_steps(self, steps: Steps, observations: Steps) -> NDArray[np.int32]:
        """For each step, the one in the same message whose observation is its next one, or -1.

        Without this nearly every observation would be sent, and kept by Kafka, twice.
        """
        order = np.argsort(steps["episode"], kind="stable")
        following = np.empty(len(steps), np.int32)
        following[order] = np.roll(order, -1)
        expected = opaque(steps, "next_observation").copy().view("<u4")
        differing = np.flatnonzero(observations.take(following).view("<u4") != expected)
        message, place = np.divmod(following, self._steps_per_batch)
        place[message != np.arange(len(steps)) // self._steps_per_batch] = -1
        place[differing // self._spaces.observation_size] = -1
        return place.astype("<i4", copy=False)

    def decode(self, message: bytes | None) -> Received:
        """Read either record. Raises `MalformedError` if the message as a whole cannot be used."""
        if message and len(message) > MAX_MESSAGE_BYTES:
            raise MalformedError(f"message: expected at most {MAX_MESSAGE_BYTES} bytes, got {len(message)}")
        name, record = unframe(message, "TransitionBatch", "Transition")
        if not 0 <= record["sequence"] < 2**62:
            raise MalformedError(f"sequence: expected 0 to 2**62, got {record['sequence']}")
        if record["mask"] is not None or record["next_mask"] is not None:
            raise MalformedError("mask: expected null, since this loop has no action masks")
        rows = self._batch_rows(record) if name == "TransitionBatch" else self._single_row(record)
        return Received(record["producer_id"], record["sequence"], record["agent"], rows)

    def _batch_rows(self, record: dict[str, Any]) -> bytes:
        count = record["count"]
        data = {name: record[name] for name in _COLUMNS}
        data["observation"] = _tensor_data("observation", record["observation"], self._observation)
        data["action"] = _tensor_data("action", [record["action"]], self._action)
        data["applied"] = _tensor_data("applied", [record["applied"] or record["action"]], self._action)
        # Sizes are checked before anything is allocated, so a false count costs nothing.
        columns = {name: _column(name, column, count, self.dtype[name].itemsize) for name, column in data.items()}
        columns["next_observation"] = self._next_observations(record, columns["observation"])
        steps = np.zeros(count, self.dtype)
        for name, column in columns.items():
            opaque(steps, name)[:] = column
        return steps.tobytes()

    def _next_observations(self, record: dict[str, Any], observations: Steps) -> Steps:
        count, data = len(observations), _tensor_data("next_observation", record["next_observation"], self._observation)
        if record["next_step"] is None:
            return _column("next_observation", data, count, observations.itemsize)
        next_step = _column("next_step", record["next_step"], count, 4).view("<i4")
        if len(wrong := next_step[(next_step < -1) | (next_step >= count)]):
            raise MalformedError(f"next_step: expected -1 to {count - 1}, got {wrong[0]}")
        unmatched, values = np.flatnonzero(next_step < 0), observations.take(next_step)
        values[unmatched] = _column("next_observation", data, len(unmatched), observations.itemsize)
        return values

    def _single_row(self, record: dict[str, Any]) -> bytes:
        values = record | {
            "episode": episode_number(record["episode"]),
            "arm": ARMS.index(record["arm"]),
            "applied": record["action"] if record["applied"] is None else record["applied"],
            "probability": math.nan if record["probability"] is None else record["probability"],
        }
        try:
            scalars = pack_scalars(*[values[name] for name in SCALARS])
        except struct.error:
            field = "applied" if isinstance(record["action"], int) and record["applied"] is not None else "action"
            raise MalformedError(f"{field}: expected one 32-bit integer, got {str(record[field])[:200]}") from None
        return (
            scalars
            + self._plain_observation("observation", record).tobytes()
            + self._plain_observation("next_observation", record).tobytes()
        )

    def _plain_observation(self, field: str, record: dict[str, Any]) -> NDArray[np.float32]:
        value, size = record[field], self._spaces.observation_size
        if not isinstance(value, list) or len(value) != size:
            got = len(value) if isinstance(value, list) else "bytes or a map"
            raise MalformedError(f"{field}: expected an array of {size} numbers, got {got}")
        with np.errstate(over="ignore"):  # Too large a value becomes infinite, and is rejected as such.
            return np.array(value, "<f4")


def _column(field: str, data: bytes, count: int, step_bytes: int) -> Steps:
    if len(data) != count * step_bytes:
        raise MalformedError(f"{field}: expected {count * step_bytes} bytes for {count} steps, got {len(data)}")
    return np.frombuffer(data, f"V{step_bytes}")


def _tensor_data(field: str, tensors: list[dict[str, Any]], expected: dict[str, Any]) -> bytes:
    layouts = [{key: tensor[key] for key in expected} for tensor in tensors]
    if layouts != [expected]:
        raise MalformedError(f"{field}: expected {[expected]}, got {str(layouts)[:200]}")
    data: bytes = tensors[0]["data"]
    return data
