"""What the learner's process keeps from one run of the learner to the next."""

import subprocess
from pathlib import Path
from typing import NamedTuple

from headrace_learner.alerts import Alerts
from headrace_learner.release.tenure import Tenure
from headrace_learner.settings import Settings
from headrace_learner.training.heartbeat import Heartbeat


class Host(NamedTuple):
    alerts: Alerts
    heartbeat: Heartbeat
    tenure: Tenure
    git_commit: str | None
    """Of the checkout that holds the settings file, if one does."""

    @classmethod
    def of(cls, config: Path, settings: Settings, alerts: Alerts) -> "Host":
        cluster, topics = settings.kafka.cluster, settings.topics
        return cls(alerts, Heartbeat(cluster, topics, alerts), Tenure(cluster, topics), _git_commit(config.parent))


def _git_commit(folder: Path) -> str | None:
    try:
        command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10).stdout.strip() or None
    except (OSError, subprocess.TimeoutExpired):
        return None
