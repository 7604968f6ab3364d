"""When a fall in the fleet's return begins and ends."""

import numpy as np

from headrace_learner.guard.tally import RETURN
from headrace_learner.settings import Settings
from headrace_learner.watch.returns import ReturnWatch
from tests.support.loop import SPACES


def test_a_fall_lasts_through_a_partial_recovery_and_ends_when_returns_are_back():
    watch = ReturnWatch(Settings.model_validate({"name": "falling", "spaces": SPACES}), print, 0)
    random, falling = np.random.default_rng(0), []
    for mean in (1.0, -2.0, 0.1, 1.0):
        returns = np.zeros(500, RETURN)
        returns["return"] = random.normal(mean, 0.05, len(returns))
        watch._watch(returns)
        falling.append(watch.fall is not None)

    assert falling == [False, True, True, False]
