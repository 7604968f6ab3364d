"""Decides what is live: operators' orders first, and then the strategy."""

import time

from headrace_infra.kafka import Cluster
from headrace_infra.reading import Tail
from headrace_learner.guard.guard import GUARD, Guard
from headrace_learner.release import pruning
from headrace_learner.release.draft import UNSENT, Draft
from headrace_learner.settings import Settings
from headrace_schemas.control import Control
from headrace_schemas.records import Exclusion, Manifest, now_micros

PRUNE_SECONDS = 10.0
# Under `immediate` every version has been live, so one an hour is kept as such.
_FORMER_MICROS = 3_600_000_000


class RepairError(Exception):
    """What is forgotten has changed, so the learner has to start again from a checkpoint that agrees."""


class Steering:
    def __init__(
        self, cluster: Cluster, settings: Settings, guard: Guard | None, exclusions: tuple[Exclusion, ...]
    ) -> None:
        """There is a guard if the strategy is `guarded`. `exclusions` are those that the store is under."""
        self._exclusions = exclusions
        self._cluster, self._options, self._guard = cluster, settings.rollout, guard
        self._controls = Tail(cluster, settings.topics.control, Control)
        self._control = Control()
        self._prune_at = time.monotonic() + PRUNE_SECONDS

    def close(self) -> None:
        self._controls.close()

    @property
    def busy(self) -> bool:
        return bool(self._guard and self._guard.busy)

    @property
    def activity(self) -> str:
        if self._control.paused:
            return "paused until `headrace policies resume`"
        if self._guard:
            return self._guard.activity
        return "every version goes live" if self._options.strategy == "immediate" else "versions are promoted by hand"

    def evidence(self) -> dict[str, float]:
        return self._guard.evidence() if self._guard else {}

    def resume(self, draft: Draft) -> None:
        rollout, canary = draft.rollout, draft.state.canary
        segments = self._options.segment_steps, self._options.segment_micros
        if (rollout.candidate and rollout.candidate.version) != (canary and canary.version):
            draft.cancel(GUARD, "its record is lost")
        elif not self._guard or segments != (rollout.segment_steps, rollout.segment_micros):
            draft.cancel(GUARD, "the rollout settings have changed")
        draft.move(segment_steps=segments[0], segment_micros=segments[1])
        if self._guard:
            self._guard.resume(draft, self._cluster)

    def listen(self) -> None:
        """Take in operators' orders. Call before `steer`, and before anything else is made of the weights."""
        self._control = self._controls.newest(self._control) or Control()
        if self._control.last_exclusion and self._control.exclusions != self._exclusions:
            raise RepairError

    def steer(self, draft: Draft, latest: Manifest | None) -> None:
        control = self._control
        before = draft.rollout.live
        if control.number > draft.rollout.control:
            self._obey(draft, control)
        rollout, strategy = draft.rollout, self._options.strategy
        if latest and not control.paused:
            if strategy == "immediate":
                behind = (rollout.live, rollout.proven) != (rollout.latest, bool(latest.updates))
                if behind and (rollout.latest.offset == UNSENT or rollout.live != control.live):
                    draft.make_live(rollout.latest, bool(latest.updates), "promoted", strategy, "it is the newest")
            elif not (rollout.live.version or rollout.proven or latest.updates):
                reason = "it is untrained, and acts only for agents that have no baseline"
                draft.make_live(rollout.latest, False, "started", strategy, reason)
        if self._guard:
            self._guard.step(draft, latest, control.paused)
        keeping, time_now = draft.state.keeping, now_micros()
        if draft.rollout.live != before and (strategy != "immediate" or time_now > keeping.former_at + _FORMER_MICROS):
            version, keep = draft.rollout.live.version, self._options.keep_versions
            draft.remember(keeping=pruning.with_former(keeping, version, time_now, keep))

    def _obey(self, draft: Draft, control: Control) -> None:
        """The command that gave the order has recorded it."""
        resumed = control.resumed > draft.rollout.control
        draft.move(control=control.number)
        if control.live:
            draft.cancel(GUARD, "an operator has chosen what is live")
            if control.live != draft.rollout.live:
                draft.remember(debt=0.0)
            draft.move(live=control.live, proven=control.proven)
        if self._guard and control.live:
            self._guard.close()
        if resumed and (shift := draft.state.shift):
            draft.remember(shift=None)
            draft.note("released", shift.version, GUARD, "an operator has ended the hold")
            if self._guard:
                self._guard.forget_usual()

    def tidy(self, draft: Draft) -> list[int]:
        """Now and then: saves the usual returns, and gives versions to delete."""
        if time.monotonic() < self._prune_at:
            return []
        self._prune_at, rollout = time.monotonic() + PRUNE_SECONDS, draft.rollout
        refs = rollout.live, rollout.candidate, self._control.live, self._guard.chosen if self._guard else None
        needed = {ref.version for ref in refs if ref} | set(self._control.labels.values())
        keeping, doomed = pruning.prune(
            draft.state.keeping, rollout.latest.version, needed, self._options.keep_versions
        )
        draft.remember(keeping=keeping, **{"usual": self._guard.usual} if self._guard else {})
        return doomed
