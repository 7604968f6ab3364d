"""The test that decides a canary. It stays valid however often it is looked at.

Episodes are taken in the order that they began, and cut into blocks that have one of each arm, so both sides of a
comparison come from the same moment. For each claim about the mean difference, a gambler bets against it on every
block. If the claim is true, the chance that the stake ever grows k-fold is at most 1/k (Ville's inequality).
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from headrace_schemas.control import Terms
from headrace_schemas.steps import CANDIDATE, COMPARED

Floats = NDArray[np.float64]
Verdict = Literal["promoted", "rolled_back", "inconclusive"]

ROLLBACK_RISK, PROMOTION_RISK = 0.05, 0.01
# The share that a candidate gets once the stake on its promotion has grown this much.
_SHARES = ((2, 0.1), (4, 0.25), (10, 0.5))
# The best fraction to bet depends on the unknown difference, so the stake is split between these.
_BETS = 0.95 * 0.55 ** np.arange(6)
_OUTLIER_SHARE = 0.005
# A version may be this many standard deviations worse than the best before it, and this share of the mean.
_MOST_DEVIATIONS, _MOST_OF_MEAN = 0.2, 0.05
# A canary goes on past a review only if the candidate leads by this many standard errors.
_LEAD = 0.5


def terms_for(usual: Floats, debt: float | None, review_episodes: int, max_episodes: int) -> Terms:
    """From the live version's returns before the canary. With no `debt`, the candidate has to be better.

    A margin is half of what earlier promotions have left of the tolerance, so no run of them can use up more.
    """
    ordered, outliers = np.sort(usual), int(len(usual) * _OUTLIER_SHARE)
    low, high = ordered[outliers], ordered[-1 - outliers]
    if low == high:  # The outliers are all that there is to see, as with rare clicks.
        low, high = ordered[0], ordered[-1]
    clipped = usual.clip(low, high)
    size = abs(float(clipped.mean()))
    spread = max(float(clipped.std()) if low < high else _MOST_OF_MEAN * size, 1e-9 * size, 1e-100)
    tolerance = min(_MOST_DEVIATIONS * spread, _MOST_OF_MEAN * size)
    margin = 0.0 if debt is None else max(0.0, tolerance - debt) / 2
    # The bounds leave room to be worse than the worst so far, and better than the best.
    return Terms(float(low - spread), float(high + spread), margin, review_episodes, max_episodes)


class Trial:
    def __init__(self, terms: Terms, share: float) -> None:
        self.terms, self.share = terms, share
        self._range = terms.high - terms.low
        self._differences: list[Floats] = []
        self._open: dict[int, list[float]] = {CANDIDATE: [], COMPARED: []}
        self._counts, self._sums = dict.fromkeys(self._open, 0), dict.fromkeys(self._open, 0.0)
        self._for_promotion, self._for_rollback = np.zeros((2, len(_BETS)))
        self._worse, self._unclipped, self._blocks = False, 0.0, 0
        self._review_at, self._futile = terms.review_episodes, False
        self.episodes = 0

    def add(self, arms: NDArray[np.uint8], returns: Floats) -> None:
        """Episodes of every arm, since they all count towards the cap."""
        while len(arms):
            part = self._review_at - self.episodes
            self._add(arms[:part], returns[:part])
            arms, returns = arms[part:], returns[part:]

    def _add(self, arms: NDArray[np.uint8], returns: Floats) -> None:
        self.episodes += len(arms)
        measured, (low, high), new = (arms == CANDIDATE) | (arms == COMPARED), (self.terms.low, self.terms.high), []
        for arm, value in zip(arms[measured].tolist(), returns[measured].tolist(), strict=True):
            self._open[arm].append(value)
            self._counts[arm], self._sums[arm] = self._counts[arm] + 1, self._sums[arm] + value
            if all(sides := self._open.values()):
                ours, theirs = (sum(min(max(one, low), high) for one in side) / len(side) for side in sides)
                new.append(ours - theirs)
                ours, theirs = (sum(side) / len(side) for side in sides)
                self._unclipped += ours - theirs
                self._open = {CANDIDATE: [], COMPARED: []}
        if new:
            self._bet(np.array(new))
        # A candidate that is merely as good must not keep newer ones waiting until the cap.
        if self.episodes >= self._review_at:
            leads = self._all_differences() + self.terms.margin
            self._futile |= len(leads) < 2 or bool(leads.mean() <= _LEAD * leads.std(ddof=1) / len(leads) ** 0.5)
            self._review_at *= 2

    def _all_differences(self) -> Floats:
        self._differences = [np.concatenate([np.empty(0), *self._differences])]
        return self._differences[0]

    def _bet(self, differences: Floats) -> None:
        self._differences.append(differences)
        self._blocks += len(differences)
        path = self._for_rollback + self._gains(-differences, 0.0).cumsum(0)
        self._for_rollback, self._worse = path[-1], self._worse or bool(_stake(path).max() >= 1 / ROLLBACK_RISK)
        self._for_promotion = self._for_promotion + self._gains(differences, -self.terms.margin).sum(0)
        stake = _stake(self._for_promotion)
        self.share = max([self.share, *(share for needed, share in _SHARES if stake >= needed)])

    def _gains(self, differences: Floats, claim: float) -> Floats:
        """The logarithm of what each bet makes of its stake, against a mean of at most `claim`."""
        return np.log1p(np.multiply.outer((differences - claim) / (self._range + claim), _BETS))

    @property
    def verdict(self) -> Verdict | None:
        if self._worse:
            return "rolled_back"
        # Clipping can hide rare disasters, so the plain mean must agree.
        plain_agrees = self._unclipped > -self.terms.margin * self._blocks
        if plain_agrees and _stake(self._for_promotion) >= 1 / PROMOTION_RISK:
            return "promoted"
        return "inconclusive" if self._futile or self.episodes >= self.terms.max_episodes else None

    def interval(self) -> tuple[float, float]:
        """For the candidate's mean clipped return less the live one's. Each end has its own decision's risk."""
        differences = self._all_differences()
        return self._least(differences, PROMOTION_RISK), -self._least(-differences, ROLLBACK_RISK)

    def _least(self, differences: Floats, risk: float) -> float:
        refuted, possible = -self._range, self._range
        for _ in range(16):
            claim = (refuted + possible) / 2
            if _stake(self._gains(differences, claim).sum(0)) >= 1 / risk:
                refuted = claim
            else:
                possible = claim
        return refuted

    def debt_after(self, debt: float) -> float:
        """Were it promoted now: what may have been lost grows by what it may be worse, or shrinks by a sure gain."""
        return max(0.0, debt - max(self.interval()[0], -self.terms.margin))

    def evidence(self) -> dict[str, float]:
        facts = {"share": self.share, "episodes": self.episodes, "max_episodes": self.terms.max_episodes}
        for name, arm in (("candidate", CANDIDATE), ("live", COMPARED)):
            facts[f"{name}_episodes"] = count = self._counts[arm]
            facts |= {f"{name}_return": self._sums[arm] / count} if count else {}
        least, most = self.interval()
        bounds = {"clip_low": self.terms.low, "clip_high": self.terms.high, "margin": self.terms.margin}
        return facts | {"difference_low": least, "difference_high": most} | bounds


def _stake(logarithms: Floats) -> Floats:
    stake: Floats = np.exp(logarithms.clip(max=700)).mean(-1)
    return stake
