"""Finds the newest checkpoint that can be resumed from, and a store to go with it."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from headrace_infra.kafka import UnavailableError
from headrace_learner.alerts import Alerts
from headrace_learner.checkpoints import contents
from headrace_learner.checkpoints.catalog import Copy, copies, examine
from headrace_learner.checkpoints.location import LocationError, locations
from headrace_learner.checkpoints.manifest import Checkpoint, Summary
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


def store_path(settings: Settings) -> Path:
    return settings.loop_dir / "store"


def set_aside(path: Path) -> None:
    """The last store that was replaced is kept for inspection."""
    if path.exists():
        kept = path.with_name("store.replaced")
        shutil.rmtree(kept, ignore_errors=True)
        path.rename(kept)


def recover(
    settings: Settings, spaces: Spaces, alerts: Alerts, exclusions: tuple[Exclusion, ...] | None = None
) -> Recovered:
    """With no word on `exclusions`, as when Kafka has lost it, those that were last in force stay so."""
    path = store_path(settings)
    unreachable: list[LocationError] = []
    found = copies(locations(settings), unreachable.append)
    past_branch = found[0].id.branch if found else 0
    store = _open(path, spaces, alerts)
    try:
        exclusions = _last_in_force(store, found) if exclusions is None else exclusions
        repaired = not store.totals.agrees_with(exclusions)
        for copy in found:
            try:
                checkpoint = copy.location.read(copy.id)
                summary = checkpoint.summary
                _require_compatible(summary, settings, spaces)
                if not summary.totals.agrees_with(exclusions):
                    repaired = True
                    continue
                snapshot = contents.read_snapshot(copy.location, checkpoint)
                if not (_covers(store, summary) and store.totals.agrees_with(exclusions)):
                    _refill(path, copy, checkpoint, store.close)
                    store = ReplayStore(path, spaces)
            except (MalformedError, LocationError) as error:
                alerts.event("resume", f"skipped checkpoint {copy.id}: {error}")
                unreachable += [error] if isinstance(error, LocationError) else []
                continue
            logger.info("resuming from checkpoint %s in %s (%s)", copy.id, copy.location, summary.position)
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
    return (
        store.holds(summary.cursor)
        and store.first_step <= summary.progress.first_step
        and store.totals.head.blocks >= summary.totals.head.blocks
    )


def _refill(path: Path, copy: Copy, checkpoint: Checkpoint, close_old: Callable[[], None]) -> None:
    """The old store is replaced only once the new one is whole."""
    logger.warning("filling the store from checkpoint %s in %s", copy.id, copy.location)
    partial = path.with_name("store.partial")
    shutil.rmtree(partial, ignore_errors=True)
    with ReplayStore(partial, checkpoint.summary.spaces) as store:
        blocks = contents.read_blocks(copy.location, checkpoint)
        store.fill(blocks, contents.read_marks(copy.location, checkpoint), checkpoint.summary.totals)
    close_old()
    set_aside(path)
    partial.rename(path)
