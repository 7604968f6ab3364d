"""The objects that a checkpoint is made of, to and from bytes."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np
from safetensors import numpy as safetensors

from headrace_learner.checkpoints.location import Location
from headrace_learner.checkpoints.manifest import Checkpoint
from headrace_learner.replay.blocks import Block, unpack
from headrace_learner.training.snapshot import Snapshot


class Priorities(NamedTuple):
    """Of the steps that come last before step number `end`."""

    end: int
    values: np.ndarray

    @property
    def first(self) -> int:
        return self.end - len(self.values)


def encode_state(snapshot: Snapshot) -> bytes:
    replay = {f"replay.{name}": value for name, value in snapshot.replay.items() if name != "priorities"}
    return safetensors.save({f"algorithm.{name}": value for name, value in snapshot.algorithm.items()} | replay)


def encode_priorities(now: Priorities, before: Priorities | None) -> bytes:
    """What differs from `before`: changed values with their places, then the values of new steps."""
    shared = before.values[now.first - before.first :] if before else now.values[:0]
    changed = np.flatnonzero(shared != now.values[: len(shared)]).astype(np.int32)
    span = np.array([now.first, now.end])
    return safetensors.save(
        {"span": span, "places": changed, "changed": now.values[changed], "new": now.values[len(shared) :]}
    )


def encode_marks(marks: dict[bytes, bytes]) -> list[bytes]:
    """In buckets, so that those of producers that have ended are not written again and again."""
    shift = max(0, 8 - (len(marks) // 1000).bit_length())
    buckets: dict[int, dict[bytes, bytes]] = defaultdict(dict)
    for producer_id, mark in marks.items():
        buckets[producer_id[0] >> shift][producer_id] = mark
    return [msgspec.msgpack.encode(bucket) for bucket in buckets.values()]


def decode_blocks(data: bytes) -> list[Block]:
    return unpack(data, list[Block])


def read_state(location: Location, checkpoint: Checkpoint) -> dict[str, dict[str, np.ndarray]]:
    parts: dict[str, dict[str, np.ndarray]] = {"algorithm": {}, "replay": {}}
    for key, value in safetensors.load(location.get(checkpoint.state)).items():
        part, _, name = key.partition(".")
        parts[part][name] = value
    return parts


def read_snapshot(location: Location, checkpoint: Checkpoint) -> Snapshot:
    parts = read_state(location, checkpoint)
    if checkpoint.priorities:
        parts["replay"]["priorities"] = _read_priorities(location, checkpoint)
    return Snapshot(checkpoint.summary.progress, parts["algorithm"], parts["replay"])


def _read_priorities(location: Location, checkpoint: Checkpoint) -> np.ndarray:
    changes = [safetensors.load(location.get(ref)) for ref in checkpoint.priorities]
    first, end = changes[-1]["span"]
    values = np.empty(end - first, np.float32)
    for change in changes:
        start, stop = change["span"] - first
        kept = change["places"] + start >= 0
        values[change["places"][kept] + start] = change["changed"][kept]
        if count := min(len(change["new"]), max(0, stop)):
            values[stop - count : stop] = change["new"][-count:]
    return values


def read_marks(location: Location, checkpoint: Checkpoint) -> dict[bytes, bytes]:
    buckets = (msgspec.msgpack.decode(location.get(ref), type=dict[bytes, bytes]) for ref in checkpoint.marks)
    return {producer_id: mark for bucket in buckets for producer_id, mark in bucket.items()}


def read_blocks(location: Location, checkpoint: Checkpoint) -> Iterator[Block]:
    for segment in checkpoint.segments:
        yield from decode_blocks(location.get(segment.ref))
