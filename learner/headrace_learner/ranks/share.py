"""What each rank has for itself: some partitions, their store, a trainer, and its part of each checkpoint."""

import hashlib
import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
from msgspec import Struct

from headrace_infra import logs
from headrace_infra.provision import TopicFacts
from headrace_learner.alerts import Alerts
from headrace_learner.checkpoints.keeper import Keeper
from headrace_learner.checkpoints.manifest import CheckpointId, Summary
from headrace_learner.checkpoints.recovery import recover, set_aside, store_path, stores
from headrace_learner.loop_settings import CheckpointSettings
from headrace_learner.ranks.group import Group, local_rank
from headrace_learner.replay.blocks import Cursor, Entry, Totals, merged
from headrace_learner.replay.ingest import Ingest, Reach
from headrace_learner.settings import Recipe, Settings
from headrace_learner.settings_file import load_settings
from headrace_learner.training import devices
from headrace_learner.training.snapshot import Progress
from headrace_learner.training.trainer import Trainer
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import Exclusion, OffsetRange, Position
from headrace_schemas.steps import scalars_of

logger = logging.getLogger(__name__)

_STEPS = logging.getLogger("headrace_learner.steps")
_FETCH_SECONDS = 0.005
# Under overload, ingest gets this long between rounds. Kafka holds the rest, and the lag shows it.
_INGEST_SECONDS = 0.2
# These bound one round's admission, and with it the size of its journal record.
_MAX_READS = 32
_MAX_RANGES = 8192


def digest_of(section: CheckpointSettings) -> str:
    """Mirrors may hold secrets, so each rank reads them for itself, and only this travels."""
    return hashlib.sha256(section.model_dump_json().encode()).hexdigest()


class Opened(Struct):
    resumed: Summary | None
    past_branch: int
    unreachable: list[str]
    repaired: bool
    totals: Totals


class Report(Struct):
    """How a rank stands, and what it has stored since its last report."""

    totals: Totals
    admitted: Cursor
    reach: Reach
    earned: list[tuple[int, bytes]]
    """For each block, when it reached the log, and the scalar fields of its steps."""
    spans: list[str]
    alerts: dict[str, str]
    checkpoint_at: int | None
    repair_from: int | None
    stopping: bool


class Share:
    """Rank 0 calls each public method on all ranks at once, so arguments and results are plain values."""

    def __init__(self, config: Path, settings: Settings, group: Group, alerts: Alerts, stop: threading.Event) -> None:
        self._config, self._group, self._alerts, self._stop = config, group, alerts, stop
        self._resources = ExitStack()
        self.settings = settings
        self._known = {digest_of(settings.checkpoints): settings.checkpoints}
        self.damaged = False
        self.journal_barrier: Callable[[], Callable[[float], bool]] = lambda: lambda _: True
        """Rank 0's part of a checkpoint waits for the journal, and the others count for nothing without it."""

    def open(
        self, recipe: str, checkpoints: str, exclusions: tuple[Exclusion, ...] | None, at_most: CheckpointId | None
    ) -> Opened:
        """Find a checkpoint and a store, under rank 0's settings. Nothing of Kafka is touched yet."""
        self.close()
        if self._group.seat.rank:
            changes = dict(Recipe.model_validate_json(recipe)) | {"checkpoints": self._section_with(checkpoints)}
            self.settings = self.settings.model_copy(update=changes)
        settings, self._spaces = self.settings, self.settings.spaces.resolve()
        self._device = devices.choose_device(settings.training)
        self.store, self._resumed, self._snapshot, past_branch, unreachable, repaired = recover(
            settings, self._spaces, self._alerts, exclusions, self._group.seat, at_most
        )
        self._resources.enter_context(self.store)
        return Opened(self._resumed, past_branch, list(map(str, unreachable)), repaired, self.store.totals)

    def _section_with(self, digest: str) -> CheckpointSettings:
        if digest not in self._known:
            section = load_settings(self._config).checkpoints
            self._known[digest_of(section)] = section
        if digest not in self._known:
            raise HeadraceError(f"{self._config}: its [checkpoints] differ from rank 0's")
        return self._known[digest]

    def prepare(self, facts: TopicFacts) -> Progress:
        settings, seat, stack = self.settings, self._group.seat, self._resources
        self.trainer = Trainer(self._spaces, settings.recipe, self._device, self.store.rows, group=self._group)
        snapshot, self._snapshot = self._snapshot, None
        if snapshot:
            self.trainer.restore(snapshot)
            if (old := snapshot.progress.reward_function) != (new := self.trainer.progress.reward_function):
                logger.info("stored steps are relabelled, from %s to %s", old or "raw rewards", new or "raw rewards")
        self._cursor, self._shaping_failures = self._resumed.cursor if self._resumed else Cursor(), 0
        self._alerts.forget("shaping")
        cluster = settings.kafka.cluster
        ingest = Ingest(cluster, settings.topics, facts, self.store, self._alerts, self.trainer.phases, seat)
        self._ingest, ingest.listener = stack.enter_context(closing(ingest)), self._take
        self._earned: list[tuple[int, bytes]] = []
        self.keeper = stack.enter_context(closing(Keeper(settings, self.store, self._alerts, self._resumed, seat)))
        for other, path in stores(settings).items():
            if other.ranks != seat.ranks and not local_rank():
                logger.info("%s is of another number of ranks, and is kept as %s", path, set_aside(path))
        return self.trainer.progress

    def close(self) -> None:
        self._resources.close()
        for name in ("store", "trainer", "keeper", "_ingest"):  # Tensors must go before the next ones are made.
            vars(self).pop(name, None)
        if self.damaged:
            self.damaged = False
            set_aside(store_path(self.settings, self._group.seat))

    def ingest(self, wait_seconds: float | None, ask_broker: bool) -> Report:
        """Store what has come, waiting a while if nothing has. With None, only report."""
        self.keeper.check()
        with self.trainer.phases("ingest"):
            deadline = time.monotonic() + _INGEST_SECONDS
            while wait_seconds is not None and self._ingest.step(wait_seconds) and time.monotonic() < deadline:
                wait_seconds = _FETCH_SECONDS
        earned, spans, self._earned = self._earned, list(self._ingest.spans), []
        self._ingest.spans.clear()
        return Report(
            totals=self.store.totals,
            admitted=self._cursor,
            reach=self._ingest.reach(ask_broker),
            earned=earned,
            spans=spans,
            alerts=self._alerts.active if self._group.seat.rank else {},
            checkpoint_at=self.keeper.newest.created_at if self.keeper.newest else None,
            repair_from=self.keeper.repair_from(self._ingest.earliest),
            stopping=self._stop.is_set() or self._group.orphaned,
        )

    def _take(self, entry: Entry) -> None:
        steps = np.frombuffer(entry.rows, self.store.dtype)
        logs.log_steps(steps, self._spaces, _STEPS)
        earned = np.frombuffer(entry.earned, steps.dtype) if entry.earned else steps
        self._earned.append((entry.timestamp, scalars_of(earned)))

    def admit(self) -> tuple[tuple[OffsetRange, ...], Cursor, Progress]:
        admitted: tuple[OffsetRange, ...] = ()
        most = _MAX_RANGES // self._group.seat.ranks
        for _ in range(_MAX_READS):
            if self._cursor == self.store.totals.head or len(admitted) >= most:
                break
            blocks = self.store.blocks_after(self._cursor)[:most]
            self.trainer.admit(np.frombuffer(b"".join([block.rows for block in blocks]), self.store.dtype))
            self._cursor = blocks[-1].end
            admitted += merged(blocks)
        self._report_shaping()
        return admitted, self._cursor, self.trainer.progress

    def _report_shaping(self) -> None:
        # Reported as the count doubles, so that a steady trickle does not flood the log.
        if (shaper := self.trainer.shaper) and shaper.failures > 2 * self._shaping_failures:
            self._shaping_failures = shaper.failures
            self._alerts.event(
                "shaping",
                f"rewards.function fails on at least {shaper.failures} steps, which are kept but not trained on: "
                f"{shaper.problem}. Mend it and start the learner again, and they are relabelled.",
            )

    def train(self, ranks: list[Progress], updates: int) -> float:
        with self._group.in_a_round():
            self.trainer.hear(ranks)
            return self.trainer.train(updates)

    def held(self) -> list[list[tuple[CheckpointId, int]]]:
        return self.keeper.held()

    def checkpoint(
        self, name: CheckpointId, created_at: int, position: Position, version: int, protected: list[CheckpointId]
    ) -> None:
        """Training pauses only for the copy made here."""
        snapshot = self.trainer.snapshot()
        summary = Summary(
            id=name,
            created_at=created_at,
            position=position,
            spaces=self._spaces,
            settings=self.settings.recipe.model_dump_json(),
            progress=snapshot.progress,
            cursor=self._cursor,
            totals=self.store.totals,
            version=version,
            seat=self._group.seat,
            device=self._device.type,
        )
        self.keeper.take(summary, snapshot, self.journal_barrier(), protected)

    def finish(self, timeout_seconds: float) -> None:
        self.keeper.finish(timeout_seconds)
