"""Decides when weights become a version, and when agents get a new exploration level."""

import hashlib
import math
import time
from contextlib import suppress
from typing import NamedTuple

from opentelemetry.trace import INVALID_SPAN_CONTEXT

from headrace_infra import policies
from headrace_infra.kafka import Cluster
from headrace_infra.policies import Model
from headrace_infra.reading import OffsetGoneError, PartitionReader, newest_record
from headrace_learner.release.onnx_export import OnnxExporter
from headrace_learner.release.publisher import Publisher, Release
from headrace_learner.settings import Settings
from headrace_learner.training.trainer import Trainer
from headrace_schemas.errors import HeadraceError, MalformedError
from headrace_schemas.records import Manifest, PolicyVersion, Position, Rollout, VersionRef, now_micros
from headrace_schemas.spaces import Spaces

# If Kafka has lost its versions, nobody knows how many were published after the last checkpoint.
_VERSION_GAP = 1_000_000


class Published(NamedTuple):
    highest: int = 0
    live: Manifest | None = None
    ref: VersionRef = VersionRef(0, 0)


def read_published(cluster: Cluster, settings: Settings, spaces: Spaces) -> Published:
    """The rollout record says which version counts, so a stray one on the policies topic decides nothing."""
    rollout = newest_record(cluster, settings.topics.rollout, Rollout)
    with PartitionReader(cluster, settings.topics.policies) as reader:
        newest = found[0].manifest.version if (found := reader.newest(PolicyVersion)) else 0
        published = Published(max(newest, rollout.live.version if rollout else 0))
        # If neither can be read, the learner publishes a version of its own.
        for named in [rollout, None] if found else []:
            with suppress(MalformedError, OffsetGoneError):
                ref = named.live if named else policies.locate(reader, newest)
                published = Published(published.highest, policies.fetch(reader, ref).manifest, ref)
                break
    if published.live and published.live.spaces != spaces:
        raise HeadraceError(
            f"spaces: {settings.name!r} has policies for {published.live.spaces}, but the settings give {spaces}. "
            "A new problem needs a new name."
        )
    return published


class Releases:
    def __init__(
        self,
        settings: Settings,
        trainer: Trainer,
        exporter: OnnxExporter,
        publisher: Publisher,
        published: Published,
        past_version: int,
        git_commit: str | None,
    ) -> None:
        """`past_version` is the highest known from elsewhere, in case Kafka has lost its topics."""
        self._settings, self._trainer, self._exporter, self._publisher = (
            settings,
            trainer,
            exporter,
            publisher,
        )
        self.latest, self._found, self.version = published.live, published.ref, published.highest
        if past_version > published.highest:
            self.version = (past_version // _VERSION_GAP + 2) * _VERSION_GAP
        rollout = publisher.rollout
        self._number, self._steps = (rollout.number, rollout.steps) if rollout else (0, 0)
        self._level: float | None = None
        self._released_at = -math.inf
        self._recipe, self._git_commit = settings.recipe.model_dump_json(), git_commit
        self.link = INVALID_SPAN_CONTEXT

    @property
    def behind(self) -> int:
        """Updates until the weights have had as many as the latest version's.

        After a crash or a lost disk they are older than what agents have, and must not replace it.
        """
        return max(0, self.latest.updates - self._trainer.updates) if self.latest else 0

    def exploration(self, stored: int) -> float:
        """A store that is being filled again must not take agents back to random actions."""
        return self._settings.exploration.level(max(stored, self._steps))

    def step(self, position: Position, stored: int, now: bool = False, rolled_back: bool = False) -> None:
        """Release what has changed, once the interval has passed. `rolled_back` weights go out though older."""
        waited = time.monotonic() - self._released_at
        if self._publisher.releasing or not (now or waited >= self._settings.rollout.interval_seconds):
            return
        level = self.exploration(stored)
        # Decisions explore at their version's own level, so that a retry gets the same action on any replica.
        fixed = None if self._settings.rewards.window_seconds is None else level
        live: Model | VersionRef
        if not self.latest or (self._trainer.releasable and (rolled_back or self._has_news(self.latest, fixed))):
            live = self._new_version(position, fixed)
        elif level != self._level:
            committed = self._publisher.rollout
            live = committed.live if committed and committed.live.version == self.latest.version else self._found
        else:
            return
        self._number, self._steps = self._number + 1, max(stored, self._steps)
        self._level, self._released_at = level, time.monotonic()
        self._publisher.release(Release(self._number, live, level, self._steps, self.link))

    def _has_news(self, latest: Manifest, decision_exploration: float | None) -> bool:
        changed = decision_exploration != latest.decision_exploration and not self.behind
        return self._trainer.updates > latest.updates or not latest.version or changed

    def _new_version(self, position: Position, decision_exploration: float | None) -> Model:
        """Until pretraining is over there is only version 0, which tells agents the spaces and never acts."""
        number, progress = self.version + 1 if self._trainer.releasable else 0, self._trainer.progress
        onnx, self.version = self._exporter.export(progress, version=number), max(self.version, number)
        self.latest = Manifest(
            version=number,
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
            decision_exploration=decision_exploration,
        )
        return Model(self.latest, onnx)
