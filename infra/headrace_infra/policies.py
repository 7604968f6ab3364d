"""Policy versions on their topic: cutting a model into parts, and finding and joining them again."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from headrace_infra.kafka import TIMEOUT_SECONDS, Cluster, UnavailableError
from headrace_infra.reading import PartitionReader, decode_or_skip, newest_record, offset_of
from headrace_schemas.control import Control, GuardState, Keeping, obeying
from headrace_schemas.errors import HeadraceError, MalformedError
from headrace_schemas.records import Manifest, PolicyVersion, Rollout, VersionRef
from headrace_schemas.topics import Topics

PART_BYTES = 800_000
MAX_MODEL_BYTES = 1_000_000_000


class Model(NamedTuple):
    manifest: Manifest
    onnx: bytes


def split(model: Model) -> Iterator[PolicyVersion]:
    starts = range(0, len(model.onnx), PART_BYTES)
    for part, start in enumerate(starts):
        yield PolicyVersion(model.manifest, part, len(starts), model.onnx[start : start + PART_BYTES])


def part_key(version: int, part: int) -> bytes:
    return f"{version}/{part}".encode()


def fetch(reader: PartitionReader, ref: VersionRef, patience_seconds: float = TIMEOUT_SECONDS) -> Model:
    """Read a version, and check it against its manifest."""
    if ref.offset < 0:
        raise MalformedError(f"version {ref.version} cannot be at offset {ref.offset}")
    deadline = time.monotonic() + patience_seconds
    # The commit marker can reach the rollout topic a moment before it reaches this one.
    while not (parts := _parts(reader, ref)):
        if time.monotonic() > deadline:
            raise UnavailableError(f"version {ref.version} is not at offset {ref.offset} of its topic")
    manifest = parts[0].manifest
    if [part.part for part in parts] != list(range(min(parts[0].parts, len(parts) + 1))):
        raise MalformedError(f"version {ref.version} is incomplete: {len(parts)} of {parts[0].parts} parts")
    onnx = b"".join(part.model for part in parts)
    if hashlib.sha256(onnx).hexdigest() != manifest.sha256:
        raise MalformedError(f"version {ref.version} is corrupt: its hash differs from the manifest's")
    return Model(manifest, onnx)


def _parts(reader: PartitionReader, ref: VersionRef) -> list[PolicyVersion]:
    parts: list[PolicyVersion] = []
    for _, part in _read(reader, ref.offset):
        if part.manifest.version != ref.version:
            if parts:
                break
            raise MalformedError(f"version {ref.version} is not at offset {ref.offset} of its topic")
        if part.parts * PART_BYTES > MAX_MODEL_BYTES:
            raise MalformedError(f"version {ref.version} is above the limit of {MAX_MODEL_BYTES:,} bytes")
        parts.append(part)
        if len(parts) >= parts[0].parts:
            break
    return parts


def orders(cluster: Cluster, topics: Topics) -> Control:
    return newest_record(cluster, topics.control, Control) or Control()


def in_force(cluster: Cluster, topics: Topics) -> Rollout | None:
    """What agents are told to run, operators' orders included."""
    rollout = newest_record(cluster, topics.rollout, Rollout)
    return rollout and obeying(rollout, orders(cluster, topics))


def required_rollout(cluster: Cluster, topics: Topics) -> Rollout:
    """The learner's last."""
    if (rollout := newest_record(cluster, topics.rollout, Rollout)) is None:
        raise HeadraceError(f"no learner has published for {topics.name!r} yet")
    return rollout


def keeping(cluster: Cluster, topics: Topics) -> Keeping:
    """A pruned version stays readable until Kafka compacts it, so only this says which can be relied on."""
    return (newest_record(cluster, topics.guard, GuardState) or GuardState()).keeping


def read_version(cluster: Cluster, topics: Topics, version: int | None = None) -> Model:
    """By default, the live one."""
    with PartitionReader(cluster, topics.policies) as reader:
        if version is not None:
            return fetch(reader, find(reader, keeping(cluster, topics), version))
        if not ((rollout := in_force(cluster, topics)) and rollout.latest.version):
            raise HeadraceError(f"no version of {topics.name!r} has been published yet")
        if not rollout.live.version:
            raise HeadraceError(f"no version is live: name one, such as the latest, {rollout.latest.version}")
        return fetch(reader, rollout.live)


def find(reader: PartitionReader, kept: Keeping, version: int) -> VersionRef:
    if version == 0:
        raise HeadraceError("version 0 stands for your own rule, and is no model")
    if version > 0 and not kept.holds(version):
        raise HeadraceError(f"version {version} has been pruned; a label keeps a version for good")
    return locate(reader, version)


def manifest_at(reader: PartitionReader, ref: VersionRef) -> Manifest:
    return next(_read(reader, ref.offset))[1].manifest


def locate(reader: PartitionReader, version: int) -> VersionRef:
    """Versions rise with offsets, so a binary search finds one without reading the others."""
    low, high = reader.bounds()
    while low < high:
        middle = (low + high) // 2
        offset, part = next(_read(reader, middle), (high, None))
        if part and (part.manifest.version, part.part) == (version, 0):
            return VersionRef(version, offset)
        if part and part.manifest.version < version:
            low = offset + 1
        else:
            high = middle
    newest = reader.newest(PolicyVersion)
    known = f"the latest is {newest[0].manifest.version}" if newest else "none has been published"
    raise HeadraceError(f"there is no version {version}: {known}")


def _read(reader: PartitionReader, start: int) -> Iterator[tuple[int, PolicyVersion]]:
    with closing(reader.read(start)) as messages:
        for message in messages:
            if (part := decode_or_skip(message, PolicyVersion)) is not None:
                yield offset_of(message), part
