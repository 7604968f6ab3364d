"""Sums steps into the raw returns of episodes, and of segments of long ones. Times are the log's, in milliseconds."""

import heapq
from collections import OrderedDict
from operator import attrgetter
from typing import TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace_schemas.steps import CANDIDATE, SCALARS, Steps, ends_episode

Returns: TypeAlias = NDArray[np.void]

# All but the return are as at the first step that was served. The version is −1 if it changed on the way.
_COPIED = ("event_time", "episode", "index", "version", "rollout", "arm", "exploration")
_OF_THE_START = _COPIED[:3]
RETURN = np.dtype([("start", "q"), *((name, SCALARS[name]) for name in _COPIED), ("return", "d")])
_MAX_OPEN = 1_000_000
# For each so many episodes that wait, one that is still open is passed over, and counts when it ends.
_OVERTAKEN_BY = 100
# How far each segment moves the level of its endless episode.
_LEVEL_RATE = 0.25


class _Open(Struct):
    heard: int
    first: Returns | None = None
    start: int | None = None
    offset: float = 0.0
    overtaken: bool = False
    total: float = 0.0
    steps: int = 0
    length: int | None = None
    goes_on: bool = True
    version: int = 0


class Tally:
    """Gives returns in the order that their episodes began. In the order that they end, short ones would lead."""

    def __init__(self, segment_steps: int, quiet: int, longest_wait: int) -> None:
        """`longest_wait` is from a decision of an episode to its step; 0 if steps come as they happen."""
        self._segment_steps, self._quiet, self._longest_wait = segment_steps, quiet + longest_wait, longest_wait
        self._open: OrderedDict[tuple[int, int], _Open] = OrderedDict()
        self._ended: list[Returns] = []
        self._levels: dict[int, float] = {}
        self._level_sum, self._wait = 0.0, 0
        # A loop that only records, as in a bulk import, costs nothing here.
        self._serving = False
        self.finished = self.abandoned = 0

    def take(self, steps: Steps, arrived: int) -> None:
        if not (len(steps) and (self._serving or steps["rollout"].any())):
            return
        self._serving, order = True, np.argsort(steps["episode"], kind="stable")
        episode, index, version = (steps[name][order] for name in ("episode", "index", "version"))
        done, place = ends_episode(steps)[order], index % self._segment_steps
        last = done | (place == self._segment_steps - 1)
        breaks = last[:-1] | (episode[1:] != episode[:-1]) | (index[1:] != index[:-1] + 1)
        firsts = np.flatnonzero(np.append(True, breaks))
        lasts = np.append(firsts[1:], len(order)) - 1
        runs = np.empty(len(firsts), RETURN)
        # Steps that something else chose earn for their episode, but say nothing of its arm or version.
        served = np.minimum.reduceat(np.where(steps["rollout"][order], np.arange(len(order)), len(order)), firsts)
        for name in _COPIED:
            runs[name] = steps[name][order[firsts if name in _OF_THE_START else np.minimum(served, lasts)]]
        runs["return"] = np.add.reduceat(steps["reward"][order], firsts)
        highest, lowest = np.maximum.reduceat(version, firsts), np.where(version, version, version.max())
        runs["version"] = np.where((highest == 0) | (np.minimum.reduceat(lowest, firsts) == highest), highest, -1)
        self._wait = self._wait or self._longest_wait * bool(index.any() or not done.all())
        runs["start"] = np.clip(runs["event_time"] // 1000, arrived - self._wait, arrived)
        whole = (runs["index"] == 0) & done[lasts]
        self._ended.append(runs[whole & (runs["rollout"] != 0)])
        self.finished += len(self._ended[-1])
        for run in np.flatnonzero(~whole).tolist():
            end = lasts[run]
            length = int(place[end]) + 1 if last[end] else None
            self._add(runs[run : run + 1], int(end - firsts[run]) + 1, length, not done[end], arrived)

    def _add(self, run: Returns, steps: int, length: int | None, goes_on: bool, arrived: int) -> None:
        """After an outage a segment's steps can come in any order, so it is whole once they add up."""
        start, _, episode, index, version, rollout, *_, total = run[0].item()
        segment, place = divmod(index, self._segment_steps)
        unit = self._open.pop((episode, segment), None) or _Open(arrived)
        unit.heard, unit.total, unit.steps = max(unit.heard, arrived), unit.total + total, unit.steps + steps
        unit.length, unit.goes_on = unit.length or length, unit.goes_on and goes_on
        unit.version = -1 if version and unit.version not in (0, version) else version or unit.version
        if rollout and (unit.first is None or index < unit.first["index"][0]):
            unit.first = run.copy()
        # In a loop of decisions the joiner cuts episodes where their arm is drawn, so only index 0 starts one.
        if not (place or (segment and self._longest_wait)):
            unit.start = start
            # Unlike plants differ more than versions do. What was known of that beforehand is taken out.
            if episode in self._levels:
                unit.offset = self._level_sum / len(self._levels) - self._levels[episode]
        if unit.length and unit.steps >= unit.length:
            self._end(episode, unit, True)
        else:
            self._open[episode, segment] = unit

    def _end(self, episode: int, unit: _Open, whole: bool) -> None:
        level = self._levels.pop(episode, None)
        self._level_sum -= level or 0
        if unit.first is not None and unit.start is not None:
            if whole and unit.first["arm"][0] != CANDIDATE:
                level = unit.total if level is None else level + _LEVEL_RATE * (unit.total - level)
            unit.first[["start", "return", "version"]] = unit.start, unit.total + unit.offset, unit.version
            self._ended.append(unit.first)
            self.finished, self.abandoned = self.finished + whole, self.abandoned + (not unit.length)
        if level is not None and unit.goes_on and unit.length and len(self._levels) < _MAX_OPEN:
            self._levels[episode], self._level_sum = level, self._level_sum + level

    def ripe(self, clock: int) -> Returns:
        """Those that began before any that is still open. `clock` is how far all of the log has been taken."""
        while self._open:
            key, unit = next(iter(self._open.items()))
            if clock - unit.heard <= self._quiet and len(self._open) <= _MAX_OPEN:
                break
            self._end(key[0], self._open.pop(key), False)
        ended = np.concatenate([np.empty(0, RETURN), *self._ended])
        awaited = (unit for unit in self._open.values() if unit.first is not None and not unit.overtaken)
        oldest = heapq.nsmallest(
            len(ended) // _OVERTAKEN_BY + 1,
            (unit for unit in awaited if unit.start is not None),
            key=attrgetter("start"),
        )
        frontier, starts = clock - self._wait + 1, np.sort(ended["start"])
        for place, unit in enumerate(oldest, 1):
            assert unit.start is not None
            behind = np.searchsorted(starts, frontier) - np.searchsorted(starts, unit.start)
            if behind < place * _OVERTAKEN_BY:
                frontier = min(frontier, unit.start)
                break
            unit.overtaken = True
        self._ended, ripe = [ended[ended["start"] >= frontier]], ended[ended["start"] < frontier]
        return ripe[np.lexsort([ripe["event_time"], ripe["start"]])]
