"""Canaries on made-up returns, with the guard's own terms, shares and verdicts."""

import math
from typing import NamedTuple

import numpy as np

from headrace_learner.guard.sequential import Trial, terms_for
from headrace_learner.loop_settings import RolloutSettings
from headrace_schemas.arms import MAX_SHARE
from headrace_schemas.steps import CANDIDATE, COMPARED, LIVE

DEFAULTS = RolloutSettings()
_LOGNORMAL_DEVIATION = math.sqrt((math.e - 1) * math.e)
# Each draws returns whose means are moved by an array of standard deviations.
RETURNS = {
    "binary": lambda random, by: (random.random(len(by)) < 0.3 + by * math.sqrt(0.3 * 0.7)).astype(float),
    "Gaussian": lambda random, by: random.normal(10 + by),
    "heavy-tailed": lambda random, by: random.lognormal(size=len(by)) + by * _LOGNORMAL_DEVIATION,
}


class Outcome(NamedTuple):
    verdict: str
    episodes: int
    served: int
    trial: Trial


def roll_out(draw, difference, random, debt=0.0, each_look=20, review=DEFAULTS.canary_episodes):
    """A rollback is checked after every comparison, and a promotion at least after every 2% more episodes."""
    usual = draw(random, np.zeros(random.choice([30, 200, 1000])))
    terms = terms_for(usual, debt, review, DEFAULTS.canary_max_episodes)
    trial, served = Trial(terms, DEFAULTS.canary_share), 0
    while not trial.verdict:
        draws = random.random(max(each_look, trial.episodes // 50))
        arms = np.where(draws >= MAX_SHARE, COMPARED, np.where(draws < trial.share, CANDIDATE, LIVE))
        trial.add(arms, draw(random, difference * (arms == CANDIDATE)))
        served += int((arms == CANDIDATE).sum())
    return Outcome(trial.verdict, trial.episodes, served, trial)
