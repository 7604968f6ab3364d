"""Sums steps into the raw returns of episodes, and of segments of long ones. Times are the log's, in milliseconds."""

import math
from collections import OrderedDict
from typing import TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace_schemas.steps import CANDIDATE, SCALARS, Steps, ends_episode

Returns: TypeAlias = NDArray[np.void]

# All but the return are as at the first step. The version is −1 if it changed on the way.
_COPIED = ("event_time", "episode", "index", "version", "rollout", "arm", "exploration")
RETURN = np.dtype([("start", "q"), *((name, SCALARS[name]) for name in _COPIED), ("return", "d")])
_MAX_OPEN = 1_000_000
# How far each segment moves the level of its endless episode.
_LEVEL_RATE = 0.25


class _Open(Struct):
    heard: int
    first: Returns | None = None
    start: float = math.inf
    total: float = 0.0
    steps: int = 0
    length: int | None = None
    goes_on: bool = True
    version: int | None = None


class Tally:
    """Gives returns in the order that their episodes began. In the order that they end, short ones would lead."""

    def __init__(self, segment_steps: int, quiet: int, longest_wait: int) -> None:
        """`longest_wait` is from a decision of an episode to its step; 0 if steps come as they happen."""
        self._segment_steps, self._quiet, self._longest_wait = segment_steps, quiet + longest_wait, longest_wait
        self._open: OrderedDict[tuple[int, int], _Open] = OrderedDict()
        self._ended: list[Returns] = []
        self._levels: dict[int, float] = {}
        self._level_sum, self._wait = 0.0, 0
        self.finished = self.abandoned = 0

    def take(self, steps: Steps, arrived: int) -> None:
        # Steps that something else chose are in neither arm.
        if not len(served := np.flatnonzero(steps["rollout"])):
            return
        order = served[np.argsort(steps["episode"][served], kind="stable")]
        episode, index, version = (steps[name][order] for name in ("episode", "index", "version"))
        done, place = ends_episode(steps)[order], index % self._segment_steps
        last = done | (place == self._segment_steps - 1)
        breaks = last[:-1] | (episode[1:] != episode[:-1]) | (index[1:] != index[:-1] + 1)
        firsts = np.flatnonzero(np.append(True, breaks))
        lasts = np.append(firsts[1:], len(order)) - 1
        runs = np.empty(len(firsts), RETURN)
        for name in _COPIED:
            runs[name] = steps[name][order[firsts]]
        runs["return"] = np.add.reduceat(steps["reward"][order], firsts)
        runs["version"][np.minimum.reduceat(version, firsts) != np.maximum.reduceat(version, firsts)] = -1
        self._wait = self._wait or self._longest_wait * bool(index.any() or not done.all())
        runs["start"] = np.clip(runs["event_time"] // 1000, arrived - self._wait, arrived)
        whole = (runs["index"] == 0) & done[lasts]
        self._ended.append(runs[whole])
        self.finished += int(whole.sum())
        for run in np.flatnonzero(~whole).tolist():
            end = lasts[run]
            length = int(place[end]) + 1 if last[end] else None
            self._add(runs[run : run + 1], int(end - firsts[run]) + 1, length, not done[end], arrived)

    def _add(self, run: Returns, steps: int, length: int | None, goes_on: bool, arrived: int) -> None:
        """After an outage a segment's steps can come in any order, so it is whole once they add up."""
        start, _, episode, index, version, *_, total = run[0].item()
        segment, place = divmod(index, self._segment_steps)
        unit = self._open.pop((episode, segment), None) or _Open(arrived, version=version)
        unit.heard, unit.total, unit.steps = max(unit.heard, arrived), unit.total + total, unit.steps + steps
        unit.length, unit.goes_on = unit.length or length, unit.goes_on and goes_on
        unit.version = version if unit.version == version else -1
        # In a loop of decisions the joiner cuts episodes where their arm is drawn, so only index 0 starts one.
        if not (place or (segment and self._longest_wait)):
            unit.first, unit.start = run.copy(), start
            # Unlike plants differ more than versions do. What was known of that beforehand is taken out.
            if episode in self._levels:
                unit.first["return"] = self._level_sum / len(self._levels) - self._levels[episode]
            else:
                unit.first["return"] = 0
        if unit.length and unit.steps >= unit.length:
            self._end(episode, unit, True)
        else:
            self._open[episode, segment] = unit

    def _end(self, episode: int, unit: _Open, whole: bool) -> None:
        level = self._levels.pop(episode, None)
        self._level_sum -= level or 0
        if unit.first is not None:
            if whole and unit.first["arm"][0] != CANDIDATE:
                level = unit.total if level is None else level + _LEVEL_RATE * (unit.total - level)
            unit.first["return"] += unit.total
            unit.first["version"] = unit.version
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
        frontier = min([clock - self._wait + 1, *(unit.start for unit in self._open.values())])
        ended = np.concatenate([np.empty(0, RETURN), *self._ended])
        self._ended, ripe = [ended[ended["start"] >= frontier]], ended[ended["start"] < frontier]
        return ripe[np.lexsort([ripe["event_time"], ripe["start"]])]
