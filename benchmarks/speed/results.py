"""Saved measurements, and what can be said of them when some runs missed their cap."""

import json
import math
import statistics
from typing import NamedTuple

from headrace_infra.folders import write_private


class Results:
    """Each measurement is on disk before the next begins."""

    def __init__(self, path):
        self._path = path
        self.all = json.loads(path.read_text()) if path.exists() else []

    def of(self, row, side):
        return [run for run in self.all if (run["row"], run["side"]) == (row, side)]

    def has(self, row, side, seed, seconds):
        """A shorter measurement is taken again, unless it is a run that reached its target."""
        runs = [run for run in self.of(row, side) if run["seed"] == seed]
        return any(run["seconds"] >= seconds or "fresh_return" in run for run in runs)

    def add(self, run):
        self._save([*(old for old in self.all if any(old[key] != run[key] for key in ("row", "side", "seed"))), run])

    def drop(self, row, side):
        self._save([run for run in self.all if (run["row"], run["side"]) != (row, side)])

    def _save(self, runs):
        write_private(self._path, ("[\n" + ",\n".join(map(json.dumps, runs)) + "\n]\n").encode())
        self.all = runs


class Bounds(NamedTuple):
    """A figure lies between these. It is exact if they are equal."""

    low: float
    high: float

    def over(self, other):
        return Bounds(self.low / other.high, self.high / other.low)

    def meets(self, target):
        """None if the caps leave it open."""
        return True if self.low >= target else False if self.high < target else None


def median(runs, figure="value", reached_by="seconds"):
    """A run that missed took longer than its cap, by any amount. The same goes for its steps."""
    lows = [run[reached_by if run["value"] is None else figure] for run in runs]
    highs = [math.inf if run["value"] is None else run[figure] for run in runs]
    return Bounds(statistics.median(lows), statistics.median(highs))


def advantage(results, row, match):
    """How many times better our median is than the best peer's. None until every side has been measured."""
    runs = [results.of(row.name, side) for side in (match.ours, *match.peers)]
    if not all(runs):
        return None
    ours, *peers = map(median, runs)
    best = Bounds(*map(max if row.is_rate else min, zip(*peers, strict=True)))
    return ours.over(best) if row.is_rate else best.over(ours)


def geometric_mean(ratios):
    return Bounds(*(math.prod(ends) ** (1 / len(ends)) for ends in zip(*ratios, strict=True)))
