"""Keeps the returns, the fleet and the conditions up to date for one run of the learner."""

import time
from functools import partial

from headrace_infra.reading import newest_record
from headrace_learner.ranks.team import Team
from headrace_learner.settings import Settings
from headrace_learner.training.host import Host
from headrace_learner.watch.fleet import FleetWatch
from headrace_learner.watch.health import Health, Reading
from headrace_learner.watch.returns import ReturnWatch
from headrace_schemas.records import ReturnSummary
from headrace_schemas.steps import Steps

_CHECK_SECONDS = 1.0


class Watch:
    def __init__(self, settings: Settings, host: Host, team: Team) -> None:
        self._team = team
        cluster, topic = settings.kafka.cluster, settings.topics.returns
        last = newest_record(cluster, topic, ReturnSummary)
        self.returns = ReturnWatch(settings, partial(host.heartbeat.produce, topic), last.time if last else 0)
        self._fleet = FleetWatch(cluster, settings.topics)
        self._exploration: float | None = None
        self._health = Health(settings, host.alerts, self._reading())
        self._check_at = 0.0
        self.q_values: dict[str, float] = {}
        self.agents: dict[str, int] = {}
        team.listener = self._take

    def close(self) -> None:
        self._fleet.close()

    @property
    def data_at(self) -> int | None:
        return 1000 * self._team.reach.newest or None

    def look(self, rollout: int, now: bool = False) -> None:
        self.returns.look(self._team.reach.clock, now)
        if time.monotonic() < self._check_at and not now:
            return
        self._check_at = time.monotonic() + _CHECK_SECONDS
        self._fleet.look(rollout)
        self._health.check(self._reading(), self.returns.fall, self._fleet.stale, self._fleet.failing)
        self.q_values, self.agents = self._team.share.trainer.q_values(), self._fleet.counts

    def _take(self, steps: Steps, arrived: int) -> None:
        self.returns.take(steps, arrived)
        if len(steps) and steps["version"][-1]:
            self._exploration = float(steps["exploration"][-1])

    def _reading(self) -> Reading:
        totals, reach, newest = self._team.totals, self._team.reach, self.data_at
        counts = totals.head.steps, totals.rejected, reach.lag
        return Reading(time.time(), *counts, reach.clock / 1000, newest and newest / 1e6, self._exploration)
