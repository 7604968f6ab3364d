"""Follows the journal back from a version, across crashes and changes of settings, to a checkpoint or the seed."""

import logging
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

from headrace_infra.kafka import Cluster
from headrace_infra.reading import PartitionReader
from headrace_learner.checkpoints import catalog
from headrace_learner.checkpoints.location import locations
from headrace_learner.checkpoints.manifest import Summary
from headrace_learner.checkpoints.parts import Part
from headrace_learner.settings import Recipe, Settings
from headrace_schemas.errors import HeadraceError, MalformedError
from headrace_schemas.records import JOURNAL, JournalBranch, JournalEntry, JournalRound, JournalVersion, Position

logger = logging.getLogger(__name__)


class Stretch(NamedTuple):
    branch: JournalBranch
    rounds: list[JournalRound]


class Lineage(NamedTuple):
    version: JournalVersion
    start: list[Part]
    """Empty for the seed."""
    stretches: list[Stretch]
    """Oldest first, each cut where the next one left it."""


def lineage(cluster: Cluster, settings: Settings, version: int, from_seed: bool = False) -> Lineage:
    topic, starts = settings.topics.journal, _Starts(settings, from_seed)
    with PartitionReader(cluster, topic) as reader, closing(reader.backwards(*JOURNAL)) as records:
        entries: Iterator[JournalEntry] = (entry for entry, _ in records)
        versions = (entry for entry in entries if isinstance(entry, JournalVersion) and entry.version <= version)
        if (made := next(versions, None)) is None or made.version != version:
            raise HeadraceError(
                f"{topic} has no version {version}: it was never made, or retention has removed its record"
            )
        place: Position | None = Position(made.branch, made.round)
        stretches: list[Stretch] = []
        rounds: list[JournalRound] = []
        while place:
            if start := starts.at(place):
                if rounds or not stretches:
                    stretches.append(Stretch(_branch_of(start[0].summary), rounds[::-1]))
                return _checked(Lineage(made, start, stretches[::-1]))
            if (entry := _find(entries, place)) is None:
                raise HeadraceError(
                    f"retention has removed {place} from {topic}, and no checkpoint is at hand between that and "
                    f"version {version}"
                )
            if isinstance(entry, JournalRound):
                rounds.append(entry)
                place = Position(place.branch, place.round - 1)
            else:
                stretches.append(Stretch(entry, rounds[::-1]))
                place, rounds = entry.parent, []
    return _checked(Lineage(made, [], stretches[::-1]))


def _checked(line: Lineage) -> Lineage:
    """Steps were dealt to new ranks from a checkpoint's blocks, which the topic cannot stand in for."""
    for (before, _), (after, _) in pairwise(line.stretches):
        if before.ranks != after.ranks:
            raise HeadraceError(
                f"branch {after.branch} went from {before.ranks} ranks to {after.ranks}, so version "
                f"{line.version.version} can be rebuilt only from the checkpoint at {after.parent}, or a later one"
            )
    return line


def _find(entries: Iterator[JournalEntry], place: Position) -> JournalBranch | JournalRound | None:
    """The entry that leads to a place: its round, or for round 0 its branch."""
    for entry in entries:
        number = entry.round if isinstance(entry, JournalRound) else 0
        if not isinstance(entry, JournalVersion) and Position(entry.branch, number) == place:
            return entry
    return None


class _Starts:
    def __init__(self, settings: Settings, none: bool) -> None:
        found = [] if none else catalog.copies(locations(settings), lambda error: logger.warning("%s", error))
        by_id = catalog.complete(found)
        self._copies: dict[Position, list[list[list[catalog.Copy]]]] = {}
        for summary in catalog.summaries(found):
            self._copies.setdefault(summary.position, []).append(by_id[summary.id])

    def at(self, place: Position) -> list[Part]:
        for by_rank in self._copies.get(place, []):
            try:
                return catalog.readable(by_rank, deep=True)
            except MalformedError as error:
                logger.warning("skipped checkpoint %s: %s", by_rank[0][0].id, error)
        return []


def _branch_of(summary: Summary) -> JournalBranch:
    """The branch's own record may be older than the journal's retention."""
    training, totals = Recipe.model_validate_json(summary.settings).training, summary.totals
    return JournalBranch(
        branch=summary.position.branch,
        parent=None,
        spaces=summary.spaces,
        settings=summary.settings,
        topic_id=str(totals.topic_id),
        device=summary.device,
        threads=training.threads,
        torch_version="",
        headrace_version="",
        created_at=summary.created_at,
        reward_function=summary.progress.reward_function,
        exclusions=totals.exclusions,
        ranks=summary.seat.ranks,
    )
