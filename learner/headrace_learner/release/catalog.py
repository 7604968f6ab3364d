"""Versions and their history, as operators read them."""

import json
from collections.abc import Iterator
from contextlib import closing
from itertools import islice, takewhile
from typing import Any

from headrace_infra import policies
from headrace_infra.kafka import Cluster
from headrace_infra.reading import PartitionReader
from headrace_schemas.control import Change, obeying
from headrace_schemas.records import Manifest, PolicyVersion
from headrace_schemas.topics import Topics

# Operators' clocks stamp their changes.
_CLOCK_MARGIN_MICROS = 600_000_000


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
            with closing(reader.backwards(PolicyVersion)) as parts:
                newest = (part.manifest for part, _ in parts if not part.part)
                kept = (manifest for manifest in newest if self._kept.holds(manifest.version))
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

    def story(self, manifest: Manifest) -> list[tuple[Change, dict[str, Any]]]:
        """Each change to a version with its evidence, oldest first."""
        since = takewhile(lambda change: change.created_at > manifest.created_at - _CLOCK_MARGIN_MICROS, self.history())
        return [(change, json.loads(change.evidence)) for change in since if change.version == manifest.version][::-1]
