"""The learner's part in joining: it runs a joiner of its own, and reports on all of them."""

import time
from collections.abc import Sequence
from contextlib import suppress

from headrace_infra.kafka import Cluster, UnavailableError
from headrace_infra.processes import Child
from headrace_infra.reading import Tail
from headrace_learner.alerts import Alerts
from headrace_learner.join.progress import Progress
from headrace_schemas.decisions import JoinProgress
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import now_micros
from headrace_schemas.topics import Topics

_LOOK_SECONDS = 0.25
_RESTART_SECONDS = 5.0
_GRACE_SECONDS = 5.0


class OwnJoiner:
    """A child process, off the learner's GIL. With no command there is none. One run `once` exits when it is idle."""

    def __init__(self, command: Sequence[str] | None, once: bool, alerts: Alerts) -> None:
        self._command, self._once, self._alerts = command, once, alerts
        self._child: Child | None = None
        self._start_at = 0.0

    @property
    def busy(self) -> bool:
        return self._child is not None and self._child.process.poll() != 0

    def keep(self, wanted: bool) -> None:
        if not (wanted and self._command):
            self.close()
        elif self._child is None:
            if time.monotonic() >= self._start_at:
                self._child, self._start_at = Child(self._command, None), time.monotonic() + _RESTART_SECONDS
        elif (code := self._child.process.poll()) is not None and (code or not self._once):
            if self._once:
                raise HeadraceError(f"the joiner exited with {code}; the log says why")
            self._alerts.event("joiner", f"the joiner exited with {code}, and is started again; the log says why")
            self._child = None

    def close(self) -> None:
        """A joiner loses nothing by being killed."""
        if self._child:
            self._child.stop(_GRACE_SECONDS)
        self._child = None


class JoinWatch:
    def __init__(self, cluster: Cluster, topics: Topics, alerts: Alerts) -> None:
        self._progress, self._alerts = Progress.read(cluster, topics), alerts
        self._tail = Tail(cluster, topics.joins, JoinProgress)
        self._since, self._look_at = now_micros(), 0.0
        self.counts: dict[str, int] = {}
        self._doubt: str | None = None

    def doubt(self) -> str | None:
        """Why joined rewards cannot be trusted just now, if they cannot."""
        self.look()
        return self._doubt

    def look(self, now: bool = False) -> None:
        if time.monotonic() < self._look_at and not now:
            return
        self._look_at = time.monotonic() + _LOOK_SECONDS
        with suppress(UnavailableError):
            for record, _ in self._tail.poll(0):
                self._progress.add(record)
        self.counts = self._progress.counts
        alerts = self._progress.alerts(self._since)
        self._doubt = "many rewards are late or match no decision" if alerts["late"] or alerts["unmatched"] else None
        for key, message in alerts.items():
            self._alerts.set_if(f"joins {key}", message)

    def close(self) -> None:
        self._tail.close()
        self._alerts.forget("joins ")
