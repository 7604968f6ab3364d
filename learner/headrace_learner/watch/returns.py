"""Turns stored steps into returns: for the guard, for the dashboard, and to see them fall."""

import math
import time
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from headrace_learner.guard.tally import RETURN, Returns, Tally
from headrace_learner.guard.usual import UsualReturns
from headrace_learner.join.timing import longest_wait
from headrace_learner.settings import Settings
from headrace_schemas.control import Shift, Usual
from headrace_schemas.records import ReturnSummary, VersionReturns
from headrace_schemas.steps import CANDIDATE, SCALAR_DTYPE, Steps

_LOOK_SECONDS = 0.1
_MERGED_BYTES, _MERGED_MILLISECONDS = 2**18, 200
# Looking takes no more than this share of the learner's time, however many episodes are open.
_MOST_TIME = 0.01
# A summary goes out each second if it has enough episodes to mean something, and otherwise after a while.
_SUMMARY_SECONDS, _SUMMARY_EPISODES, _SLOW_SUMMARY_SECONDS = 1.0, 10, 30.0
# A lower return that lasts this long is the new normal.
_FALL_SECONDS = 24 * 3600
_EARLIER_EPISODES = 100


class ReturnWatch:
    def __init__(self, settings: Settings, publish: Callable[[ReturnSummary], None], published: int) -> None:
        """Returns up to the time `published` have been, and come again only as a repair reads the log anew."""
        self._published = published
        rollout, wait = settings.rollout, settings.rewards.window_seconds and longest_wait(settings.rewards.rules())
        self.tally = Tally(rollout.segment_steps, round(1000 * rollout.quiet_seconds), int(wait or 0))
        self._publish, self._fleet = publish, UsualReturns(Usual())
        self._unsent: Returns = np.empty(0, RETURN)
        self._look_at, self._sent_at, self._fell_at = 0.0, time.monotonic(), 0.0
        self._rows, self._arrived = bytearray(), 0
        self.fall: Shift | None = None
        self.listener: Callable[[Returns], None] = lambda _: None

    @property
    def recent(self) -> list[float]:
        return list(self._fleet.recent[-20:].tolist())

    def take(self, steps: Steps, arrived: int) -> None:
        """Takes their scalar fields. Small blocks are tallied together: a call costs as much as a thousand steps."""
        if abs(arrived - self._arrived) > _MERGED_MILLISECONDS or len(self._rows) > _MERGED_BYTES:
            self._tally_rows()
        if steps.nbytes > _MERGED_BYTES:
            self._tally_rows()
            return self.tally.take(steps, arrived)
        self._arrived = max(self._arrived, arrived) if self._rows else arrived
        self._rows += steps.tobytes()
        return None

    def _tally_rows(self) -> None:
        if self._rows:
            rows, self._rows = self._rows, bytearray()
            self.tally.take(np.frombuffer(rows, SCALAR_DTYPE), self._arrived)

    def look(self, clock: int, now: bool = False) -> None:
        if (started := time.monotonic()) < self._look_at and not now:
            return
        self._tally_rows()
        if len(returns := self.tally.ripe(clock)):
            self.listener(returns)
            self._watch(returns[returns["arm"] != CANDIDATE])
            self._unsent = np.append(self._unsent, returns[1000 * returns["start"] > self._published])
        seconds = _SUMMARY_SECONDS if len(self._unsent) >= _SUMMARY_EPISODES else _SLOW_SUMMARY_SECONDS
        if len(self._unsent) and (now or started - self._sent_at >= seconds):
            self._publish(_summary(self._unsent))
            self._unsent, self._sent_at = self._unsent[:0], started
        self._look_at = started + max(_LOOK_SECONDS, (time.monotonic() - started) / _MOST_TIME)

    def _watch(self, returns: Returns) -> None:
        """Whatever the versions: the fleet earns less than it did."""
        earlier = self._fleet.mean_of_last(_EARLIER_EPISODES) if len(self._fleet.recent) else -math.inf
        shift, now = self._fleet.add(returns), time.monotonic()
        if fall := self.fall:
            back = self._fleet.mean_of_last(fall.episodes) > fall.before - (fall.before - fall.after) / 5
            if back or now - self._fell_at > _FALL_SECONDS:
                self.fall, self._fleet = None, UsualReturns(Usual())
        elif shift and shift.after < shift.before:
            # When many returns come at once, what the shift is measured against holds some fallen ones too.
            self.fall, self._fell_at = replace(shift, before=max(shift.before, earlier)), now


def _summary(returns: Returns) -> ReturnSummary:
    keys, places = np.unique(2 * returns["version"] + (returns["arm"] == CANDIDATE), return_inverse=True)
    counts = np.bincount(places)
    rows = zip(keys.tolist(), counts.tolist(), (np.bincount(places, returns["return"]) / counts).tolist(), strict=True)
    by_version = [VersionReturns(key // 2, bool(key % 2), count, mean) for key, count, mean in rows]
    return ReturnSummary(1000 * int(returns["start"].max()), by_version)
