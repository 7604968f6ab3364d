"""Tells a learner that was replaced from one that was only cut off for a while."""

from headrace_infra.kafka import Cluster
from headrace_infra.reading import newest_record
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import JOURNAL
from headrace_schemas.topics import Topics


class FencedError(HeadraceError):
    """Another learner has taken over the loop."""


class Tenure:
    """Lasts as long as the process, so that a restart within it never fences the learner that replaced it."""

    def __init__(self, cluster: Cluster, topics: Topics) -> None:
        self._cluster, self._topics = cluster, topics
        self.branch: int | None = None
        """The highest that this process has committed or taken over from."""

    def newest_branch(self) -> int:
        entry = newest_record(self._cluster, self._topics.journal, *JOURNAL)
        return entry.branch if entry else 0

    def check(self) -> None:
        if self.branch is not None and (newest := self.newest_branch()) > self.branch:
            raise FencedError(f"another learner (branch {newest}) has taken over {self._topics.name!r}")
