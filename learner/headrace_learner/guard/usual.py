"""The recent returns of what is live. They set a canary's bounds, and show when the reward itself has changed."""

import math

import numpy as np

from headrace_learner.guard.sequential import Floats
from headrace_learner.guard.tally import Returns
from headrace_schemas.control import Shift, Usual

_KEPT, _SAVED, _FOR_TERMS = 16_000, 1000, 1000
# A shift shows in the last so many episodes, against up to four times as many before. Rare rewards need the long ones.
_WINDOWS = (20, 50, 125, 320, 800, 2000, 5000)
_LEAST_BEFORE, _STRIDE = 40, 200
_ERRORS = 5.0
# Exploration changes returns too.
_SAME_EXPLORATION = 0.01


class UsualReturns:
    def __init__(self, saved: Usual) -> None:
        self.version, self._steady, self._exploration = saved.version, saved.steady, saved.exploration
        self.ruled = saved.ruled
        """Whether some agent is known to serve a baseline."""
        self._values: Floats = np.frombuffer(saved.returns, "<f8")

    def __len__(self) -> int:
        return len(self._values)

    @property
    def recent(self) -> Floats:
        return self._values[-_FOR_TERMS:]

    def mean_of_last(self, count: int) -> float:
        return float(self._values[-count:].mean())

    def saved(self) -> Usual:
        return Usual(
            self.version, self._values[-_SAVED:].tobytes(), min(self._steady, _SAVED), self._exploration, self.ruled
        )

    def add(self, returns: Returns) -> Shift | None:
        """Gives the first shift that they show."""
        shift = None
        for start in range(0, len(returns), _STRIDE):
            part = returns[start : start + _STRIDE]
            self._values, self._steady = np.append(self._values, part["return"])[-_KEPT:], self._steady + len(part)
            if np.abs(part["exploration"] - self._exploration).max() > _SAME_EXPLORATION:
                self._exploration = float(part["exploration"][-1])
                differs = np.abs(part["exploration"][::-1] - self._exploration) > _SAME_EXPLORATION
                self._steady = int(differs.argmax()) if differs.any() else len(part)
            shift = shift or self._shift()
        return shift

    def _shift(self) -> Shift | None:
        values = self._values[max(0, len(self._values) - self._steady) :]
        for count in _WINDOWS:
            before, after = values[-5 * count : -count], values[-count:]
            if len(before) < max(count, _LEAST_BEFORE):
                break
            old, new, variance = float(before.mean()), float(after.mean()), float(before.var())
            error = math.sqrt(variance / len(before) + max(variance, float(after.var())) / count)
            # Rare rewards can vanish within a fraction of their deviation, so half of their mean is sharp too.
            one_signed = before.min() >= 0 or before.max() <= 0
            sharp = min(math.sqrt(variance), abs(old) / 2 if one_signed else math.inf)
            if abs(new - old) > max(_ERRORS * error, sharp, 0.01 * abs(old)):
                return Shift(self.version, old, new, count)
        return None

    def is_over(self, shift: Shift) -> bool:
        """Whether returns are nearly back where they were. What came between is then forgotten."""
        last, gap = self._values[-2 * shift.episodes :], abs(shift.after - shift.before)
        halves = last[: shift.episodes], last[shift.episodes :]
        if len(last) < 2 * shift.episodes or any(abs(half.mean() - shift.before) > gap / 3 for half in halves):
            return False
        self._values = halves[1]
        return True
