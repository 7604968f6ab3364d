"""Keeps the returns, the fleet and the conditions up to date for one run of the learner."""

import logging
import time
from functools import partial

import numpy as np

from headrace_infra import logs
from headrace_infra.kafka import Cluster
from headrace_infra.reading import newest_record
from headrace_learner.replay.blocks import Entry
from headrace_learner.replay.ingest import Ingest
from headrace_learner.replay.store import ReplayStore
from headrace_learner.settings import Settings
from headrace_learner.training.host import Host
from headrace_learner.training.trainer import Trainer
from headrace_learner.watch.fleet import FleetWatch
from headrace_learner.watch.health import Health, Reading
from headrace_learner.watch.returns import ReturnWatch
from headrace_schemas.records import ReturnSummary

_STEPS = logging.getLogger("headrace_learner.steps")
_CHECK_SECONDS = 1.0


class Watch:
    def __init__(self, settings: Settings, host: Host, store: ReplayStore, ingest: Ingest, trainer: Trainer) -> None:
        self._store, self._ingest, self._trainer = store, ingest, trainer
        cluster, topic = Cluster(settings.kafka.bootstrap_servers), settings.topics.returns
        last = newest_record(cluster, topic, ReturnSummary)
        self.returns = ReturnWatch(settings, partial(host.heartbeat.produce, topic), last.time if last else 0)
        self._fleet = FleetWatch(cluster, settings.topics)
        self._exploration: float | None = None
        self._health = Health(settings, host.alerts, self._reading())
        self._check_at = 0.0
        self.q_values: dict[str, float] = {}
        self.agents: dict[str, int] = {}
        ingest.listener = self._take

    def close(self) -> None:
        self._fleet.close()

    @property
    def data_at(self) -> int | None:
        return 1000 * max((mark.timestamp for mark in self._store.totals.bookmarks.values()), default=0) or None

    def look(self, rollout: int, now: bool = False) -> None:
        self.returns.look(self._ingest.clock, now)
        if time.monotonic() < self._check_at and not now:
            return
        self._check_at = time.monotonic() + _CHECK_SECONDS
        self._fleet.look(rollout)
        self._health.check(self._reading(), self.returns.fall, self._fleet.stale, self._fleet.failing)
        self.q_values, self.agents = self._trainer.q_values(), self._fleet.counts

    def _take(self, entry: Entry) -> None:
        steps = np.frombuffer(entry.rows, self._store.dtype)
        logs.log_steps(steps, self._store.spaces, _STEPS)
        self.returns.take(np.frombuffer(entry.earned, steps.dtype) if entry.earned else steps, entry.timestamp)
        if len(steps) and steps["version"][-1]:
            self._exploration = float(steps["exploration"][-1])

    def _reading(self) -> Reading:
        totals, newest = self._store.totals, self.data_at
        counts = totals.head.steps, totals.rejected, self._ingest.lag()
        return Reading(time.time(), *counts, self._ingest.clock() / 1000, newest and newest / 1e6, self._exploration)
