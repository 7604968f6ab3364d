"""The conditions that page someone. The status, the metrics and the alert rules all name these."""

from collections import deque
from typing import NamedTuple

from headrace_learner.alerts import Alerts
from headrace_learner.settings import Settings
from headrace_schemas.control import Shift
from headrace_schemas.records import AgentReport

# Each condition, and how the keys of its alerts start.
CONDITIONS = {
    "exploration_not_decaying": ("health exploration",),
    "return_falling": ("health fall",),
    "reward_shifting": ("guard shift",),
    "late_rewards": ("joins late", "joins unmatched"),
    "no_data": ("health data",),
    "growing_lag": ("health lag",),
    "stale_agents": ("health stale",),
    "failing_checkpoints": ("checkpoints ",),
    "failing_environments": ("health environments",),
    "rejections": ("health rejections",),
    "memory": ("memory",),
    "other": ("",),
}
_REJECTION_SECONDS = 600
_SAMPLES_IN_A_WINDOW = 60


def conditions_of(alerts: Alerts) -> tuple[str, ...]:
    active = {next(name for name, starts in CONDITIONS.items() if key.startswith(starts)) for key in alerts.keys}
    return tuple(name for name in CONDITIONS if name in active)


class Reading(NamedTuple):
    """Times are in seconds since 1970."""

    time: float
    stored: int
    rejected: int
    lag: int
    stored_through: float
    newest_step: float | None
    exploration: float | None
    """That of the newest step which a version chose."""


class _Window:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._readings = seconds, deque[Reading]()

    def oldest(self, now: Reading) -> tuple[Reading, bool]:
        """Takes a reading. Gives the one from a window ago, and whether it is really that old."""
        readings = self._readings
        if not readings or now.time - readings[-1].time >= self._seconds / _SAMPLES_IN_A_WINDOW:
            readings.append(now)
        while len(readings) > 1 and now.time - readings[1].time >= self._seconds:
            readings.popleft()
        return readings[0], now.time - readings[0].time >= self._seconds


class Health:
    """Messages hold no figure that keeps moving, since each new wording is logged again."""

    def __init__(self, settings: Settings, alerts: Alerts, start: Reading) -> None:
        self._limits, self._schedule, self._alerts = settings.alerts, settings.exploration, alerts
        self._started_at = start.time
        self._lag, self._exploration, self._rejections = map(
            _Window, (self._limits.lag_seconds, self._limits.exploration_seconds, _REJECTION_SECONDS)
        )
        self._rejections.oldest(start)
        alerts.forget("health ")

    def check(self, now: Reading, fall: Shift | None, stale: list[AgentReport], failing: list[AgentReport]) -> None:
        found = {
            "data": self._no_data(now),
            "lag": self._growing_lag(now),
            "exploration": self._stuck_exploration(now),
            "rejections": self._many_rejections(now),
            "fall": fall
            and f"the fleet's mean return has fallen from {fall.before:.4g} to {fall.after:.4g}. "
            "`headrace replay --since 1h --by agent` and `--by version` show where.",
            "stale": stale
            and f"{_some(stale)} not on the current rollout: {stale[0].problem or 'it has stopped following'}",
            "environments": failing and f"{_some(failing)} failing: {failing[0].environment_problem}",
        }
        for key, message in found.items():
            self._alerts.set_if(f"health {key}", message)

    def _no_data(self, now: Reading) -> str | None:
        if now.lag or now.time - (now.newest_step or self._started_at) < self._limits.no_data_seconds:
            return None
        return f"no step has come for {self._limits.no_data_seconds:g} s. Check the agents, and their way to Kafka."

    def _growing_lag(self, now: Reading) -> str | None:
        before, whole = self._lag.oldest(now)
        if not (whole and now.lag > before.lag > 0 and now.time - now.stored_through > self._limits.lag_seconds):
            return None
        return (
            f"the learner is over {self._limits.lag_seconds:g} s behind Kafka, and its lag is growing. "
            "`headrace learn --profile` says where its time goes."
        )

    def _stuck_exploration(self, now: Reading) -> str | None:
        (before, whole), schedule = self._exploration.oldest(now), self._schedule
        if not whole or schedule.schedule == "constant" or now.exploration is None or before.exploration is None:
            return None
        above_end = now.exploration > min(schedule.start, schedule.end) + 1e-4
        if not (above_end and now.stored > before.stored and now.exploration >= before.exploration):
            return None
        return (
            f"agents have explored at {now.exploration:.2g} for {self._limits.exploration_seconds:g} s, although the "
            f"schedule decays to {schedule.end:g}. They may be stale; and decisions keep their level until a rollout."
        )

    def _many_rejections(self, now: Reading) -> str | None:
        before, _ = self._rejections.oldest(now)
        rejected = now.rejected - before.rejected
        if rejected <= self._limits.rejected_share * (rejected + now.stored - before.stored):
            return None
        return (
            f"over {100 * self._limits.rejected_share:g}% of recent steps are rejected. "
            "`headrace replay --topic rejected` says why."
        )


def _some(reports: list[AgentReport]) -> str:
    more = f" and {len(reports) - 1} more are" if len(reports) > 1 else " is"
    return f"agent {reports[0].agent[:200]!r}{more}"
