"""Steps on the wire: rows to `TransitionBatch` messages, and either kind of message to rows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace_schemas.errors import MalformedError
from headrace_schemas.framing import frame, unframe
from headrace_schemas.plain import plain_row
from headrace_schemas.spaces import Spaces
from headrace_schemas.steps import MASKS, SCALARS, Steps, action_dtype, observation_dtype, opaque, step_dtype

# Kafka's default limit, and a batch size that leaves room for framing under it.
MAX_MESSAGE_BYTES = 1_048_588
BATCH_BYTES = 900_000


class Origins(NamedTuple):
    """Who decided each step, and who sent its rewards."""

    names: list[str]
    """Each has the agent, and then every sender on a line of its own."""
    places: NDArray[np.int32]


class Received(NamedTuple):
    """One decoded message. `rows` are laid out as `step_dtype` says, and their values are not yet checked."""

    producer_id: bytes
    sequence: int
    agent: str
    rows: bytes
    origins: Origins | None = None


class TransitionCodec:
    """Encodes and decodes the steps of one loop."""

    def __init__(self, spaces: Spaces) -> None:
        self.dtype = step_dtype(spaces)
        self.spaces, self._observation_dtype = spaces, observation_dtype(spaces)
        self._observation = [{"key": s.key, "dtype": s.dtype, "shape": list(s.shape)} for s in spaces.observation]
        self._action = {"key": None, "dtype": action_dtype(spaces).base.name, "shape": list(spaces.action.shape)}
        self._masks = MASKS if spaces.discrete else ()
        room = BATCH_BYTES - (2 * len(repr(self._observation).encode()) if spaces.is_dict else 0)
        self.steps_per_batch = max(1, room // (self.dtype.itemsize + 4))

    def encode(
        self, steps: Steps, producer_id: bytes, first_sequence: int, agent: str, origins: Origins | None = None
    ) -> Iterator[tuple[bytes, int]]:
        """Yield as many `TransitionBatch` messages as the steps need, each with its step count."""
        # Columns are gathered once for all messages: each large numpy copy gives up the GIL,
        # and a busy application thread takes milliseconds to hand it back.
        columns = {name: opaque(steps, name).copy() for name in (*SCALARS, "action", "applied", *self._masks)}
        observations = opaque(steps, "observation").copy()
        next_step = self._next_steps(steps, observations)
        unmatched = np.flatnonzero(next_step < 0)
        next_observations = opaque(steps, "next_observation")[unmatched]
        for sequence, start in enumerate(range(0, len(steps), self.steps_per_batch), first_sequence):
            end = min(start + self.steps_per_batch, len(steps))
            data = {name: column[start:end].tobytes() for name, column in columns.items()}
            first, last = np.searchsorted(unmatched, [start, end])
            record = {
                "producer_id": producer_id,
                "sequence": sequence,
                "agent": agent,
                "count": end - start,
                **{name: data[name] for name in SCALARS},
                "observation": self._tensors(observations[start:end]),
                "next_observation": self._tensors(next_observations[first:last]),
                "next_step": next_step[start:end].tobytes(),
                **{name: data[name] if data.get(name, b"").strip(b"\0") else None for name in MASKS},
                "action": self._action | {"data": data["action"]},
                "applied": self._action | {"data": data["applied"]} if data["applied"] != data["action"] else None,
                "origins": origins.names if origins else [],
                "origin": origins.places[start:end].tobytes() if origins else None,
            }
            yield frame("TransitionBatch", record), end - start

    def _tensors(self, observations: Steps) -> list[dict[str, Any]]:
        keys = self._observation_dtype.names
        rows = observations.view(self._observation_dtype) if keys else observations
        parts = [opaque(rows, key).copy() for key in keys] if keys else [rows]
        return [layout | {"data": part.tobytes()} for layout, part in zip(self._observation, parts, strict=True)]

    def _next_steps(self, steps: Steps, observations: Steps) -> NDArray[np.int32]:
        """For each step, the one in the same message whose observation is its next one, or -1.

        Without this nearly every observation would be sent, and kept by Kafka, twice.
        """
        order = np.argsort(steps["episode"], kind="stable")
        if (np.diff(steps["episode"][order]) != 0).all():  # As with one-step episodes: there is nothing to compare.
            return np.full(len(steps), -1, "<i4")
        following = np.empty(len(steps), np.int32)
        following[order] = np.roll(order, -1)
        word = next(size for size in (8, 4, 2, 1) if observations.itemsize % size == 0)
        expected = opaque(steps, "next_observation").copy().view(f"u{word}")
        differing = np.flatnonzero(observations.take(following).view(f"u{word}") != expected)
        message, place = np.divmod(following, self.steps_per_batch)
        place[message != np.arange(len(steps)) // self.steps_per_batch] = -1
        place[differing // (observations.itemsize // word)] = -1
        return place.astype("<i4", copy=False)

    def decode(self, message: bytes | None) -> Received:
        """Read either record. Raises `MalformedError` if the message as a whole cannot be used."""
        if message and len(message) > MAX_MESSAGE_BYTES:
            raise MalformedError(f"message: expected at most {MAX_MESSAGE_BYTES} bytes, got {len(message)}")
        name, record = unframe(message, "TransitionBatch", "Transition")
        if not 0 <= record["sequence"] < 2**62:
            raise MalformedError(f"sequence: expected 0 to 2**62, got {record['sequence']}")
        rows = self._batch_rows(record) if name == "TransitionBatch" else plain_row(record, self.spaces)
        return Received(record["producer_id"], record["sequence"], record["agent"], rows, _origins(record))

    def _batch_rows(self, record: dict[str, Any]) -> bytes:
        count = record["count"]
        data = {name: record[name] for name in (*SCALARS, *MASKS) if record[name] is not None}
        if not self._masks and (given := data.keys() & MASKS):
            raise MalformedError(f"{min(given)}: expected null, since only discrete actions have masks")
        [data["action"]] = _tensor_data("action", [record["action"]], [self._action])
        [data["applied"]] = _tensor_data("applied", [record["applied"] or record["action"]], [self._action])
        # Sizes are checked before anything is allocated, so a false count costs nothing.
        columns = {name: _column(name, column, count, self.dtype[name].itemsize) for name, column in data.items()}
        columns["observation"] = self._observations("observation", record, count)
        columns["next_observation"] = self._next_observations(record, columns["observation"])
        steps = np.zeros(count, self.dtype)
        for name, column in columns.items():
            opaque(steps, name)[:] = column
        return steps.tobytes()

    def _observations(self, field: str, record: dict[str, Any], count: int) -> Steps:
        dtype, tensors = self._observation_dtype, sorted(record[field], key=lambda tensor: tensor["key"] or "")
        data = _tensor_data(field, tensors, self._observation)
        if not dtype.names:
            return _column(field, data[0], count, dtype.itemsize)
        parts = [_column(field, part, count, dtype[key].itemsize) for key, part in zip(dtype.names, data, strict=True)]
        joined = np.empty(count, dtype)
        for key, part in zip(dtype.names, parts, strict=True):
            opaque(joined, key)[:] = part
        return joined.view(f"V{dtype.itemsize}")

    def _next_observations(self, record: dict[str, Any], observations: Steps) -> Steps:
        count = len(observations)
        if record["next_step"] is None:
            return self._observations("next_observation", record, count)
        next_step = _column("next_step", record["next_step"], count, 4).view("<i4")
        if len(wrong := next_step[(next_step < -1) | (next_step >= count)]):
            raise MalformedError(f"next_step: expected -1 to {count - 1}, got {wrong[0]}")
        unmatched = np.flatnonzero(next_step < 0)
        given = self._observations("next_observation", record, len(unmatched))
        if len(given) == count:
            return given
        values = observations.take(next_step)
        values[unmatched] = given
        return values


def _origins(record: dict[str, Any]) -> Origins | None:
    if record.get("origin") is None:
        return None
    places = _column("origin", record["origin"], record["count"], 4).view("<i4")
    if len(places) and not 0 <= places.min() <= places.max() < len(record["origins"]):
        raise MalformedError(f"origin: expected places in a list of {len(record['origins'])}")
    return Origins(record["origins"], places)


def _column(field: str, data: bytes, count: int, step_bytes: int) -> Steps:
    if len(data) != count * step_bytes:
        raise MalformedError(f"{field}: expected {count * step_bytes} bytes for {count} steps, got {len(data)}")
    return np.frombuffer(data, f"V{step_bytes}")


def _tensor_data(field: str, tensors: list[dict[str, Any]], expected: list[dict[str, Any]]) -> list[bytes]:
    layouts = [{key: tensor[key] for key in expected[0]} for tensor in tensors]
    if layouts != expected:
        raise MalformedError(f"{field}: expected {str(expected)[:200]}, got {str(layouts)[:200]}")
    return [tensor["data"] for tensor in tensors]
