"""The agents that are reporting, and which of them need an operator."""

import time
from collections import OrderedDict
from contextlib import suppress
from typing import NamedTuple

from headrace_agents.reporter import BEAT_SECONDS
from headrace_infra.kafka import Cluster, UnavailableError
from headrace_infra.reading import Tail
from headrace_schemas.records import AgentReport
from headrace_schemas.topics import Topics

GONE_SECONDS = 3 * BEAT_SECONDS
_MAX_AGENTS, _MOST_POLLS = 100_000, 20


class _Known(NamedTuple):
    report: AgentReport
    heard_at: float
    owed: int
    """The rollout that it must have applied by its next report, and since when it has had to."""
    owed_since: float
    stale: bool


class FleetWatch:
    def __init__(self, cluster: Cluster, topics: Topics) -> None:
        self._reports = Tail(cluster, topics.agents, AgentReport)
        self._known: OrderedDict[str, _Known] = OrderedDict()
        self._failures = 0

    def close(self) -> None:
        self._reports.close()

    def look(self, rollout: int) -> None:
        now = time.monotonic()
        with suppress(UnavailableError):
            for _ in range(_MOST_POLLS):
                if not (arrivals := self._reports.poll(0)):
                    break
                for report, _ in arrivals:
                    self.add(report, rollout, now)
        while self._known and (
            len(self._known) > _MAX_AGENTS or now - next(iter(self._known.values())).heard_at > GONE_SECONDS
        ):
            self._known.popitem(last=False)

    def add(self, report: AgentReport, rollout: int, now: float) -> None:
        known = self._known.pop(report.agent, None)
        self._failures += max(0, report.environment_failures - (known.report.environment_failures if known else 0))
        behind = known is not None and report.rollout < known.owed
        owed, since = (known.owed, known.owed_since) if known and behind else (rollout, now)
        stale = bool(report.problem) or now - since >= BEAT_SECONDS / 2
        self._known[report.agent] = _Known(report, now, owed, since, stale)

    @property
    def stale(self) -> list[AgentReport]:
        return sorted((known.report for known in self._known.values() if known.stale), key=lambda one: one.agent)

    @property
    def failing(self) -> list[AgentReport]:
        reports = (known.report for known in self._known.values())
        return sorted((report for report in reports if report.environment_problem), key=lambda one: one.agent)

    @property
    def counts(self) -> dict[str, int]:
        counts = {"reporting": len(self._known), "stale": len(self.stale), "failing": len(self.failing)}
        return counts | {"environment_failures": self._failures}
