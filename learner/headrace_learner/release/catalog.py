"""Versions and their history, as operators read them."""

import json
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from typing import Any

from headrace_infra import policies
from headrace_infra.kafka import Cluster
from headrace_infra.reading import FIRST_STRIDE, PartitionReader, offset_of
from headrace_schemas.control import Change, obeying
from headrace_schemas.records import NO_VERSION, Exclusion, Manifest, PolicyVersion, VersionRef
from headrace_schemas.topics import Topics

# Operators' clocks stamp their changes.
_CLOCK_MARGIN_MICROS = 600_000_000


def newest_manifests(reader: PartitionReader) -> Iterator[Manifest]:
    """Newest first. A version's parts lie side by side, so most of a large model is jumped over."""
    parts, later = reader.backwards(PolicyVersion), None
    while found := next(parts, None):
        part, message = found
        if not part.part:
            yield part.manifest
        elif part.part > FIRST_STRIDE and part.manifest == later:  # One stray part is no ground for a jump.
            parts = reader.backwards(PolicyVersion, before=offset_of(message) - part.part + 1)
        later = part.manifest


class Catalog:
    def __init__(self, cluster: Cluster, topics: Topics) -> None:
        self._cluster, self._topics = cluster, topics
        rollout, self.control = policies.required_rollout(cluster, topics), policies.orders(cluster, topics)
        self.rollout, self._kept = obeying(rollout, self.control), policies.keeping(cluster, topics)

    def manifests(self, count: int) -> list[Manifest]:
        """The newest, and any that is in use or labelled. Newest first."""
        rollout = self.rollout
        named = {ref.version for ref in (rollout.live, rollout.candidate) if ref} | set(self.control.labels.values())
        with PartitionReader(self._cluster, self._topics.policies) as reader:
            kept = (manifest for manifest in newest_manifests(reader) if self._kept.holds(manifest.version))
            found = {manifest.version: manifest for manifest in islice(kept, count)}
            for version in filter(self._kept.holds, named - found.keys() - {0}):
                found[version] = policies.manifest_at(reader, policies.locate(reader, version))
        return [found[version] for version in sorted(found, reverse=True)]

    def manifest(self, version: int) -> Manifest:
        with PartitionReader(self._cluster, self._topics.policies) as reader:
            return policies.manifest_at(reader, policies.find(reader, self._kept, version))

    def role(self, version: int) -> str | None:
        if self.rollout.candidate and version == self.rollout.candidate.version:
            return f"candidate at {self.rollout.candidate_share:.0%}"
        if version == self.rollout.live.version:
            return "live" if self.rollout.proven else "live where there is no baseline"
        return None

    def labels(self, version: int) -> list[str]:
        return sorted(label for label, number in self.control.labels.items() if number == version)

    def history(self) -> Iterator[Change]:
        """Newest first."""
        with PartitionReader(self._cluster, self._topics.history) as reader:
            yield from (change for change, _ in reader.backwards(Change))

    def last_clean(
        self, fits: Callable[[Change, bool], bool], also: tuple[Exclusion, ...] = ()
    ) -> tuple[VersionRef, bool] | None:
        """The newest version to have been live that is kept and has trained on nothing forgotten, and if it was proven.

        `fits` is asked about each change, and told whether an operator has since rolled back from its version.
        """
        exclusions, left, poisoned, undone = (*also, *self.control.exclusions), set[int](), set[int](), False
        with PartitionReader(self._cluster, self._topics.policies) as reader:
            for change in self.history():
                left |= {change.live} if undone else set()
                undone = change.is_rollback
                if change.live in poisoned or not fits(change, change.live in left):
                    continue
                if not change.live:
                    return NO_VERSION, change.proven
                if self._kept.holds(change.live):
                    ref = policies.locate(reader, change.live)
                    if not (exclusions and policies.manifest_at(reader, ref).trained_on(exclusions)):
                        return ref, change.proven
                    poisoned.add(change.live)
        return None

    def story(self, manifest: Manifest) -> list[tuple[Change, dict[str, Any]]]:
        """Each change to a version with its evidence, oldest first."""
        since = takewhile(lambda change: change.created_at > manifest.created_at - _CLOCK_MARGIN_MICROS, self.history())
        return [(change, json.loads(change.evidence)) for change in since if change.version == manifest.version][::-1]
