"""What stored steps say of the live version and of a canary. A canary's evidence is read again after any restart."""

from contextlib import closing
from itertools import islice

import numpy as np

from headrace_infra.kafka import Cluster
from headrace_infra.reading import PartitionReader
from headrace_learner.guard.sequential import Trial
from headrace_learner.guard.tally import RETURN, Returns, Tally
from headrace_learner.guard.usual import UsualReturns
from headrace_learner.replay.blocks import Totals
from headrace_learner.replay.intake import Intake
from headrace_learner.replay.seen import Seen
from headrace_learner.settings import Settings
from headrace_schemas.control import Canary, Shift, Usual
from headrace_schemas.spaces import Spaces
from headrace_schemas.steps import CANDIDATE, COMPARED, LIVE, step_dtype

_CATCH_UP_MESSAGES = 16
_HANDED_ON = 1000


class Evidence:
    def __init__(self, settings: Settings, spaces: Spaces, tally: Tally) -> None:
        rollout, self._spaces, self._topic = settings.rollout, spaces, settings.topics.transitions
        self._segment_micros = rollout.segment_micros if settings.rewards.window_seconds else None
        self.tally, self.usual = tally, UsualReturns(Usual())
        self.unread: list[Returns] = []
        self.trial: Trial | None = None
        self._canary: Canary | None = None
        self._drawn: set[tuple[int, int]] = set()
        self._candidates: Returns = np.empty(0, RETURN)

    def start(self, canary: Canary, share: float) -> None:
        self._canary, self.trial = canary, Trial(canary.terms, share)

    def stop(self) -> None:
        self._canary, self.trial, self._drawn, self._candidates = None, None, set(), np.empty(0, RETURN)

    def follow(self, version: int) -> None:
        """A version that was promoted brings its canary's returns, so a reward that breaks just then is noticed."""
        self.usual = UsualReturns(Usual(version))
        self.usual.add(self._candidates[self._candidates["version"] == version])

    def catch_up(self, cluster: Cluster, totals: Totals) -> None:
        """Read from the canary's start to where ingest goes on. Raises `OffsetGoneError` if that has expired."""
        assert self._canary
        starts = {entry.partition: entry.offset for entry in self._canary.offsets}
        intake = Intake(self._spaces, totals.exclusions)
        for partition, bookmark in totals.bookmarks.items():
            if bookmark.offset <= (start := starts.get(partition, 0)):
                continue
            seen = Seen(lambda _: None)
            with (
                PartitionReader(cluster, self._topic, partition) as reader,
                closing(reader.read(start, bookmark.offset)) as messages,
            ):
                while batch := list(islice(messages, _CATCH_UP_MESSAGES)):
                    entry, _ = intake.sort(partition, batch, seen)
                    self.tally.take(
                        np.frombuffer(entry.earned or entry.rows, step_dtype(self._spaces)), entry.timestamp
                    )

    def look(self, live: int) -> Shift | None:
        """Until a version is proven the usual returns are version 0's, and those of `live` where it stands in."""
        if not self.unread:
            return None
        returns = np.concatenate(self.unread)
        self.unread.clear()
        if not self.usual.version:
            if not self.usual.ruled and ((returns["version"] == 0) & (returns["arm"] != CANDIDATE)).any():
                self.usual = UsualReturns(Usual(ruled=True))
            # Where only some agents have the rule, it is the rule that has to be beaten, and not their average.
            if self.usual.ruled:
                returns["arm"][(returns["arm"] == COMPARED) & (returns["version"] != 0)], live = LIVE, 0
        if self.trial and self._canary:
            during = self._once_each(returns[returns["rollout"] >= self._canary.rollout])
            self.trial.add(during["arm"], during["return"])
            self._candidates = np.append(self._candidates, during[during["arm"] == CANDIDATE])[-_HANDED_ON:]
        usual = np.isin(returns["version"], [self.usual.version, live]) & (returns["arm"] != CANDIDATE)
        return self.usual.add(returns[usual])

    def _once_each(self, returns: Returns) -> Returns:
        """An episode id that comes back within its segment gets the same arm, so it is no new draw."""
        if not self._segment_micros:
            return returns
        fresh = np.zeros(len(returns), bool)
        segments = (returns["event_time"] // self._segment_micros).tolist()
        for place, key in enumerate(zip(returns["episode"].tolist(), segments, strict=True)):
            fresh[place] = key not in self._drawn
            self._drawn.add(key)
        return returns[fresh]
