"""What earlier learners have left in Kafka."""

from contextlib import suppress
from typing import NamedTuple

from headrace_infra import policies
from headrace_infra.kafka import Cluster
from headrace_infra.reading import OffsetGoneError, PartitionReader, newest_record
from headrace_learner.settings import Settings
from headrace_schemas.control import GuardState
from headrace_schemas.errors import HeadraceError, MalformedError
from headrace_schemas.records import NO_VERSION, Manifest, PolicyVersion, Rollout, VersionRef
from headrace_schemas.spaces import Spaces


class Published(NamedTuple):
    highest: int
    latest: Manifest | None
    ref: VersionRef
    live_is_there: bool
    emptied: bool
    """Whether the policies topic holds nothing."""
    state: GuardState


def read_published(cluster: Cluster, settings: Settings, spaces: Spaces) -> Published:
    """The rollout record says which versions count, so a stray one on the policies topic decides nothing."""
    rollout = newest_record(cluster, settings.topics.rollout, Rollout)
    with PartitionReader(cluster, settings.topics.policies) as reader:
        newest = found[0].manifest.version if (found := reader.newest(PolicyVersion)) else 0
        ref = rollout.latest if rollout else NO_VERSION
        latest = _manifest(reader, ref) if found else None
        if found and not latest:  # If neither can be read, the learner publishes a version of its own.
            with suppress(HeadraceError):
                latest = _manifest(reader, ref := policies.locate(reader, newest))
        live = rollout.live if rollout else NO_VERSION
        live_is_there = not live.version or bool(found and (latest if live == ref else _manifest(reader, live)))
    if (known := rollout or latest) and known.spaces != spaces:
        raise HeadraceError(
            f"spaces: {settings.name!r} has policies for {known.spaces}, but the settings give {spaces}. "
            "A new problem needs a new name."
        )
    state = newest_record(cluster, settings.topics.guard, GuardState) or GuardState()
    highest = max(newest, rollout.latest.version if rollout else 0)
    return Published(highest, latest, ref if latest else NO_VERSION, live_is_there, not found, state)


def _manifest(reader: PartitionReader, ref: VersionRef) -> Manifest | None:
    with suppress(MalformedError, OffsetGoneError):
        return policies.fetch(reader, ref).manifest if ref.version else None
    return None
