"""The learner's status, gathered from its parts."""

import statistics
from typing import NamedTuple

from headrace_learner.join.oversight import JoinWatch
from headrace_learner.ranks.team import Team
from headrace_learner.release.publisher import Publisher
from headrace_learner.release.releases import Releases
from headrace_learner.release.steering import Steering
from headrace_learner.settings import Settings
from headrace_learner.training import devices
from headrace_learner.training.host import Host
from headrace_learner.training.rounds import Rounds
from headrace_learner.watch.health import conditions_of
from headrace_learner.watch.watch import Watch
from headrace_schemas.records import PartitionOffset, Status, now_micros

# Simulators may run this many rounds ahead, so that steps are made while the learner trains.
LEAD_ROUNDS = 3
_UNPACED_STEPS = 10_000


class Statuses(NamedTuple):
    settings: Settings
    host: Host
    device: str
    team: Team
    rounds: Rounds
    publisher: Publisher
    releases: Releases
    steering: Steering
    watch: Watch
    joins: JoinWatch | None

    def now(self, last: bool = False) -> Status:
        totals, trainer, rollout = self.team.totals, self.team.share.trainer, self.publisher.rollout
        stored, own, tallied = totals.head.steps, trainer.working_set.links.recent_returns, self.watch.returns.recent
        returns = (own or tallied) if self.team.ranks == 1 else (tallied or own)
        wanted = trainer.steps_for(LEAD_ROUNDS * self.settings.training.round_updates)
        training, reason = self._activity()
        self.host.heartbeat.measure()
        if self.joins:
            self.joins.look(last)
        return Status(
            state="training" if training else "waiting",
            reason=reason,
            alerts=self.host.alerts.messages,
            branch=self.rounds.position.branch,
            device=self.device,
            stored=stored,
            rejected=totals.rejected,
            duplicates=totals.duplicates,
            missed=totals.missed,
            episodes=totals.episodes,
            updates=trainer.updates,
            wanted=stored + _UNPACED_STEPS if wanted is None else wanted,
            epsilon=self.releases.exploration(stored),
            loss=self.rounds.loss,
            mean_return=statistics.fmean(returns) if returns else None,
            reward_terms=trainer.shaper.means if trainer.shaper else {},
            joined=self.joins.counts if self.joins else {},
            lag=self.team.reach.lag,
            offsets=tuple(PartitionOffset(*position) for position in self.team.reach.positions.items()),
            live_version=rollout.live.version if rollout else 0,
            latest_version=self.releases.version,
            rollout=self.steering.activity,
            canary=self.steering.evidence(),
            checkpoint_at=self.team.checkpoint_at,
            repair_from=self.team.repair_from,
            rss_bytes=self.host.heartbeat.rss_bytes,
            cpu_percent=self.host.heartbeat.cpu_percent,
            gpu_bytes=devices.gpu_bytes(trainer.device),
            created_at=now_micros(),
            conditions=conditions_of(self.host.alerts),
            excluded=totals.excluded,
            q_values=self.watch.q_values,
            phases=dict(trainer.phases.seconds),
            agents=self.watch.agents,
            data_at=self.watch.data_at,
            live_since=rollout.live_since if rollout else None,
            latest_at=self.releases.latest.created_at if self.releases.latest else None,
        )

    def _activity(self) -> tuple[bool, str]:
        stored, settings = self.team.totals.head.steps, self.settings.training
        behind = max(self.releases.behind, self.team.share.trainer.pretraining)
        held = f"; no version is published for {behind} more updates" if behind else ""
        if self.releases.repairing:
            held = "; a repair is under way, and its weights are published once they have caught up"
        if not settings.replay_ratio:
            return False, "storing only, since training.replay_ratio is 0"
        if stored < settings.min_steps:
            return False, f"waiting for steps: {stored} of the {settings.min_steps} needed to start{held}"
        if self.rounds.owed or self.rounds.trained_lately:
            return True, f"training{held}"
        return (
            False,
            f"waiting for steps: the replay ratio of {settings.replay_ratio:g} allows no more updates{held}",
        )
