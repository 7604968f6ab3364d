"""All ranks' shares as one, for the rest of the learner."""

import logging
from collections import deque
from collections.abc import Callable

import numpy as np

from headrace_infra.provision import TopicFacts
from headrace_infra.telemetry import MAX_LINKS
from headrace_learner.alerts import Alerts
from headrace_learner.checkpoints.manifest import CheckpointId
from headrace_learner.checkpoints.parts import whole
from headrace_learner.checkpoints.retention import to_keep
from headrace_learner.ranks.calls import Calls
from headrace_learner.ranks.share import Opened, Share, digest_of
from headrace_learner.replay.blocks import Totals
from headrace_learner.replay.ingest import Reach
from headrace_learner.settings import Settings
from headrace_schemas.records import Exclusion, OffsetRange, Position, now_micros
from headrace_schemas.steps import SCALAR_DTYPE, Steps

logger = logging.getLogger(__name__)

_NO_CHECKPOINT = CheckpointId(0, 0)
_IDLE_SECONDS = 0.05
# A rank whose partitions are quiet holds up the others for as long as it waits.
_SHARED_IDLE_SECONDS = 0.005


class Team:
    def __init__(self, calls: Calls, settings: Settings, alerts: Alerts) -> None:
        self._calls, self._settings, self._alerts = calls, settings, alerts
        self.share, self.ranks, self.spaces = calls.share, calls.group.seat.ranks, settings.spaces.resolve()
        self.spans: deque[str] = deque(maxlen=MAX_LINKS)
        """Of ingest, since the last round."""
        self.listener: Callable[[Steps, int], None] = lambda *_: None
        """Is shown the scalar fields of steps that have just been stored, and when they reached the log."""

    def close(self) -> None:
        self._calls.close_shares()

    def open(self, exclusions: tuple[Exclusion, ...] | None) -> Opened:
        """Resume from the newest checkpoint that every rank can."""
        self.share.settings, at_most = self._settings, None
        recipe, unreachable, repaired = self._settings.recipe.model_dump_json(), list[str](), False
        while True:
            opened = self._calls.each(Share.open, recipe, digest_of(self._settings.checkpoints), exclusions, at_most)
            unreachable += [problem for one in opened for problem in one.unreachable]
            repaired |= any(one.repaired for one in opened)
            names = [one.resumed.id if one.resumed else _NO_CHECKPOINT for one in opened]
            if len(set(names)) == len({one.totals.exclusions for one in opened}) == 1:
                break
            at_most, exclusions = min(names), max((one.totals.exclusions for one in opened), key=len)
        parts = [one.resumed for one in opened if one.resumed]
        totals, past_branch = Totals.of([one.totals for one in opened]), max(one.past_branch for one in opened)
        return Opened(whole(parts) if parts else None, past_branch, unreachable, repaired, totals)

    def prepare(self, facts: TopicFacts) -> None:
        if facts.partitions < self.ranks:
            logger.warning("%d ranks share %d partitions, so some have no steps", self.ranks, facts.partitions)
        progress = self._calls.each(Share.prepare, facts)
        self.share.trainer.hear(progress)
        self.look()

    def ingest(self, wait: bool) -> None:
        self._hear(wait * (_IDLE_SECONDS if self.ranks == 1 else _SHARED_IDLE_SECONDS), False)

    def look(self, ask_broker: bool = False) -> None:
        self._hear(None, ask_broker)

    def _hear(self, wait_seconds: float | None, ask_broker: bool) -> None:
        reports = self._calls.each(Share.ingest, wait_seconds, ask_broker)
        self.totals = Totals.of([report.totals for report in reports])
        self.reach = Reach.of([report.reach for report in reports])
        self._heads = [report.totals.head for report in reports]
        self.all_admitted = self._heads == [report.admitted for report in reports]
        self.stopping = any(report.stopping for report in reports)
        self.checkpoint_at = _of_all(min, [report.checkpoint_at for report in reports])
        self.repair_from = _of_all(max, [report.repair_from for report in reports])
        self._alerts.others = {
            f"{key} of rank {rank}": f"rank {rank}: {message}"
            for rank, report in enumerate(reports)
            for key, message in report.alerts.items()
        }
        with self.share.trainer.phases("watch"):
            for report in reports:
                self.spans.extend(report.spans)
                for arrived, rows in report.earned:
                    self.listener(np.frombuffer(rows, SCALAR_DTYPE), arrived)

    def admit(self) -> tuple[OffsetRange, ...]:
        ranges, cursors, progress = zip(*self._calls.each(Share.admit), strict=True)
        self._progress, self.all_admitted = list(progress), self._heads == list(cursors)
        self.share.trainer.hear(self._progress)
        return sum(ranges, ())

    def train(self, updates: int) -> float:
        return self._calls.each(Share.train, self._progress, updates)[0]

    def checkpoint(self, name: CheckpointId, position: Position, version: int) -> None:
        """Ranks' writes can fail apart, so what a lone learner would keep of the whole checkpoints is protected."""
        protected: set[CheckpointId] = set()
        for held in zip(*self._calls.each(Share.held), strict=True) if self.ranks > 1 else ():
            protected |= to_keep(dict(set(held[0]).intersection(*held)), self._settings.checkpoints)
        self._calls.each(Share.checkpoint, name, now_micros(), position, version, list(protected))

    def finish(self, timeout_seconds: float) -> None:
        self._calls.each(Share.finish, timeout_seconds)
        self.look()


def _of_all(choose: Callable[[list[int]], int], times: list[int | None]) -> int | None:
    known = [time for time in times if time is not None]
    return choose(known) if len(known) == len(times) else None
