"""Finds the newest checkpoint that can be resumed from, and a store to go with it."""

import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from headrace_infra.kafka import UnavailableError
from headrace_learner.alerts import Alerts
from headrace_learner.checkpoints import contents, parts
from headrace_learner.checkpoints.catalog import Copy, complete, copies, examine, readable
from headrace_learner.checkpoints.location import LocationError, locations
from headrace_learner.checkpoints.manifest import CheckpointId, Summary
from headrace_learner.checkpoints.parts import Part
from headrace_learner.ranks.seat import ALONE, Seat
from headrace_learner.replay.store import DamagedStoreError, ReplayStore
from headrace_learner.settings import SHAPE_KEYS, Recipe, Settings
from headrace_learner.settings_file import SettingsError, differences
from headrace_learner.training.snapshot import Snapshot
from headrace_schemas.errors import MalformedError
from headrace_schemas.records import Exclusion
from headrace_schemas.spaces import Spaces

logger = logging.getLogger(__name__)


class Recovered(NamedTuple):
    store: ReplayStore
    summary: Summary | None
    snapshot: Snapshot | None
    past_branch: int
    """The highest in any checkpoint's name, damaged ones included."""
    unreachable: list[LocationError]
    repaired: bool = False
    """Whether something was passed over because of what `headrace forget` covers, or no longer covers."""


def store_path(settings: Settings, seat: Seat = ALONE) -> Path:
    return settings.loop_dir / seat.named("store")


def stores(settings: Settings) -> dict[Seat, Path]:
    """Those on this machine."""
    return {seat: path for path in sorted(settings.loop_dir.glob("store*")) if (seat := Seat.of(path.name, "store"))}


def set_aside(path: Path) -> Path:
    """The last store that was replaced is kept for inspection."""
    kept = path.with_suffix(".replaced")
    if path.exists():
        shutil.rmtree(kept, ignore_errors=True)
        path.rename(kept)
    return kept


def recover(
    settings: Settings,
    spaces: Spaces,
    alerts: Alerts,
    exclusions: tuple[Exclusion, ...] | None = None,
    seat: Seat = ALONE,
    at_most: CheckpointId | None = None,
) -> Recovered:
    """With no word on `exclusions`, as when Kafka has lost it, those that were last in force stay so."""
    path = store_path(settings, seat)
    unreachable: list[LocationError] = []
    found = copies(locations(settings), unreachable.append)
    past_branch = found[0].id.branch if found else 0
    store = _open(path, spaces, alerts)
    try:
        exclusions = _last_in_force(store, found) if exclusions is None else exclusions
        repaired = not store.totals.agrees_with(exclusions)
        for name, needed in _candidates(found, seat, at_most):
            try:
                held = _read(needed, seat)
                summary = parts.whole([part.summary for part in held])
                _require_compatible(summary, settings, spaces)
                if not summary.totals.agrees_with(exclusions):
                    repaired = True
                    continue
                if summary.seat == seat and _covers(store, summary) and store.totals.agrees_with(exclusions):
                    snapshot = contents.read_snapshot(*held[0])
                else:
                    summary, snapshot = _refill(path, held, seat, store.close)
                    store = ReplayStore(path, spaces)
            except (MalformedError, LocationError) as error:
                alerts.event("resume", f"skipped checkpoint {name}: {error}")
                unreachable += [error] if isinstance(error, LocationError) else []
                continue
            logger.info("resuming from checkpoint %s in %s (%s)", name, held[0].location, summary.position)
            return Recovered(_under(store, exclusions), summary, snapshot, past_branch, unreachable, repaired)
        if not store.totals.agrees_with(exclusions):
            if unreachable:
                raise UnavailableError(f"no clean checkpoint is at hand for the repair, and {unreachable[0]}")
            logger.warning("no checkpoint is clean, so training starts afresh from the topic")
        elif store.first_step:
            alerts.event(
                "store",
                f"no checkpoint can be resumed from, and the store in {path} has evicted its first steps. "
                "It is set aside, and training starts afresh from the topic.",
            )
        if store.first_step or not store.totals.agrees_with(exclusions):
            store.close()
            set_aside(path)
            store = ReplayStore(path, spaces)
        return Recovered(_under(store, exclusions), None, None, past_branch, unreachable, repaired)
    except BaseException:
        store.close()
        raise


def _candidates(
    found: list[Copy], seat: Seat, at_most: CheckpointId | None
) -> Iterator[tuple[CheckpointId, list[list[Copy]]]]:
    """Each copy of this rank's part. If there was another number of ranks, all the parts at once."""
    for name, by_rank in complete(found).items():
        if at_most is None or name <= at_most:
            tries = [[[copy]] for copy in by_rank[seat.rank]] if len(by_rank) == seat.ranks else [by_rank]
            yield from ((name, needed) for needed in tries)


def _read(needed: list[list[Copy]], seat: Seat) -> list[Part]:
    name, location = needed[0][0]
    return [Part(location, location.read(name))] if location.seat == seat else readable(needed, deep=True)


def _last_in_force(store: ReplayStore, found: list[Copy]) -> tuple[Exclusion, ...]:
    if store.totals.topic_id:
        return store.totals.exclusions
    return next((held.summary.totals.exclusions for _, held, _ in examine(found, deep=False) if held), ())


def _under(store: ReplayStore, exclusions: tuple[Exclusion, ...]) -> ReplayStore:
    if store.totals.exclusions != exclusions:
        store.amend(exclusions=exclusions)
    return store


def _open(path: Path, spaces: Spaces, alerts: Alerts) -> ReplayStore:
    try:
        return ReplayStore(path, spaces)
    except DamagedStoreError as error:
        alerts.event("store", f"{error}. It is set aside, and filled again from a checkpoint and the topic.")
    set_aside(path)
    return ReplayStore(path, spaces)


def _require_compatible(summary: Summary, settings: Settings, spaces: Spaces) -> None:
    changed = differences(Recipe.model_validate_json(summary.settings), settings.recipe)
    problems = [changed[key] for key in SHAPE_KEYS if key in changed]
    if summary.spaces != spaces:
        problems.append(f"spaces: {summary.spaces} -> {spaces}")
    if problems:
        raise SettingsError(
            f"checkpoint {summary.id} cannot be resumed with these settings: {'; '.join(problems)}. "
            "Change them back, or start a new loop under another name."
        )


def _covers(store: ReplayStore, summary: Summary) -> bool:
    if not summary.cursor.blocks and (summary.cursor.steps or summary.totals.bookmarks):
        return False  # A rank can be dealt offsets and counters but no block, by which to know its store.
    return (
        store.holds(summary.cursor)
        and store.first_step <= summary.progress.first_step
        and store.totals.head.blocks >= summary.totals.head.blocks
    )


def _refill(path: Path, held: list[Part], seat: Seat, close_old: Callable[[], None]) -> tuple[Summary, Snapshot]:
    """The old store is replaced only once the new one is whole."""
    logger.warning("filling the store from checkpoint %s in %s", held[0].summary.id, held[0].location)
    partial = path.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    with ReplayStore(partial, held[0].summary.spaces) as store:
        filled = parts.fill(store, held, seat)
    close_old()
    set_aside(path)
    partial.rename(path)
    return filled
