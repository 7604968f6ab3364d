"""Decides when weights become a version, and commits that with whatever else agents are to be told."""

import hashlib
import math
import time
from collections import deque
from collections.abc import Callable
from itertools import product

from msgspec.structs import replace
from opentelemetry.trace import SpanContext

from headrace_infra.policies import PART_BYTES, Model, part_key
from headrace_infra.telemetry import MAX_LINKS
from headrace_learner.guard.guard import GUARD
from headrace_learner.release.draft import UNSENT, Draft
from headrace_learner.release.onnx_export import OnnxExporter, UnsoundError
from headrace_learner.release.published import Published
from headrace_learner.release.publisher import Publisher, Release
from headrace_learner.release.steering import Steering
from headrace_learner.replay.blocks import Totals
from headrace_learner.settings import Settings
from headrace_learner.training.host import Host
from headrace_learner.training.trainer import Trainer
from headrace_schemas.control import Keeping
from headrace_schemas.records import NO_VERSION, Exclusion, Manifest, Position, Rollout, VersionRef, now_micros

# If Kafka has lost its versions, nobody knows how many were published after the last checkpoint.
_VERSION_GAP = 1_000_000


class Releases:
    def __init__(
        self,
        settings: Settings,
        host: Host,
        trainer: Trainer,
        exporter: OnnxExporter,
        publisher: Publisher,
        steering: Steering,
        published: Published,
        past_version: int,
        exclusions: tuple[Exclusion, ...],
        caught_up: Callable[[], bool],
    ) -> None:
        """`past_version` is the highest known from elsewhere, in case Kafka has lost its topics."""
        self._settings, self._trainer, self._exporter = settings, trainer, exporter
        self._publisher, self._steering, self._git_commit = publisher, steering, host.git_commit
        self._alerts, self._caught_up = host.alerts, caught_up
        self._exclusions = exclusions
        self.latest, self.version, self._state = published.latest, published.highest, published.state
        if past_version > published.highest:
            self.version = (past_version // _VERSION_GAP + 2) * _VERSION_GAP
        rollout = publisher.rollout or Rollout(0, 0, NO_VERSION, 0.0, 0, 0, trainer.spaces, proven=False)
        self._first: Draft | None = Draft(replace(rollout, latest=published.ref), published.state)
        if published.emptied:
            self._first.remember(keeping=Keeping(first=self.version + 1, swept=self.version + 1))
        if not published.live_is_there:
            self._first.cancel(GUARD, "Kafka has lost the live version")
            self._first.move(live=NO_VERSION, proven=False)
        steering.resume(self._first)
        self._steps, self._released_at, self._unsound_at = rollout.steps, -math.inf, -1
        self._recipe = settings.recipe.model_dump_json()
        self.rounds: deque[SpanContext] = deque(maxlen=MAX_LINKS)
        """The spans of those since the latest version."""

    @property
    def repairing(self) -> bool:
        """Whether the latest version was trained under other exclusions, and so must not be promoted."""
        return self.latest is not None and not self.latest.is_under(self._exclusions)

    @property
    def behind(self) -> int:
        """Updates until the weights have had as many as the latest version's.

        After a crash or a lost disk they are older than what agents have, and must not replace it.
        """
        return max(0, self.latest.updates - self._trainer.updates) if self.latest and not self.repairing else 0

    def exploration(self, stored: int) -> float:
        """A store that is being filled again must not take agents back to random actions."""
        return self._settings.exploration.level(max(stored, self._steps))

    def step(self, position: Position, totals: Totals, now: bool = False, rolled_back: bool = False) -> None:
        """New weights and levels wait for the interval, and nothing else does. `rolled_back` ones go though older."""
        self._steering.listen()
        if self._publisher.releasing:
            return
        committed, first, self._first = self._publisher.rollout, self._first, None
        draft = first or (committed and Draft(committed, self._state))
        assert draft
        before, model, stored = draft.rollout, None, totals.head.steps
        if due := now or time.monotonic() - self._released_at >= self._settings.rollout.interval_seconds:
            news = rolled_back or not self.latest or self._trainer.updates > self.latest.updates
            # Repaired weights may have had fewer steps for good, so they go out once they have had all that there are.
            news = news or (self.repairing and self._caught_up())
            if news and self._trainer.releasable and (model := self._new_version(position, totals)):
                draft.move(latest=VersionRef(self.version, UNSENT))
            if (level := self.exploration(stored)) != before.exploration:
                draft.move(exploration=level)
        self._steering.steer(draft, None if self.repairing else self.latest)
        if draft.rollout.live != before.live:
            draft.move(live_since=now_micros())
        # A retry gets the same action on any replica, so the level for decisions moves only with their versions.
        if first or (draft.rollout.live, draft.rollout.candidate) != (before.live, before.candidate):
            deciding = self._settings.rewards.window_seconds is not None
            draft.move(decision_exploration=self.exploration(stored) if deciding else None)
        parts = range(self._exporter.size // PART_BYTES + 2)
        doomed = [part_key(*part) for part in product(self._steering.tidy(draft), parts)]
        if not (first or draft.rollout != before or draft.state != self._state or draft.changes):
            return
        if due and (model or draft.rollout.exploration != before.exploration):
            self._released_at = time.monotonic()
        state, self._state = None if draft.state == self._state else draft.state, draft.state
        self._steps = max(stored, self._steps)
        draft.move(number=before.number + 1, steps=self._steps)
        self._publisher.release(Release(draft.rollout, model, state, draft.changes, doomed, list(self.rounds)))
        if model:
            self.rounds.clear()

    def _new_version(self, position: Position, totals: Totals) -> Model | None:
        if (progress := self._trainer.overall).updates == self._unsound_at:
            return None
        onnx = self._exporter.export(progress, version=self.version + 1)
        try:
            self._exporter.verify(onnx, self._trainer.probe)
        except UnsoundError as error:
            self._alerts.set("unsound", f"the newest weights are not published: {error}")
            self._unsound_at, self._released_at = progress.updates, time.monotonic()
            return None
        self._alerts.clear("unsound")
        self.version += 1
        self.latest = Manifest(
            version=self.version,
            parent=self.latest.version if self.latest else None,
            position=position,
            spaces=self._trainer.spaces,
            sha256=hashlib.sha256(onnx).hexdigest(),
            steps=progress.steps,
            episodes=progress.episodes,
            updates=progress.updates,
            settings=self._recipe,
            created_at=now_micros(),
            reward_function=progress.reward_function,
            git_commit=self._git_commit,
            offsets=totals.offsets,
            exclusions=tuple(exclusion.number for exclusion in self._exclusions),
        )
        return Model(self.latest, onnx)
