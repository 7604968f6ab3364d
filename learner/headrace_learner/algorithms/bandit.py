"""A contextual bandit: each action's expected reward, by regression on the steps that took it."""

from torch import Tensor

from headrace_learner.algorithms.batches import Batches
from headrace_learner.algorithms.dqn import DQN
from headrace_learner.algorithms.kit import Kit


class Bandit(DQN):
    """Q-learning with nothing to bootstrap from."""

    # Least squares in all but name, so that a rare jackpot counts at its true worth.
    _error_limit = 1000.0

    def __init__(self, kit: Kit) -> None:
        super().__init__(kit)
        # The trailing average of the weights acts, since it carries less of the last batches' noise.
        self.policy.q = self._target.module

    def targets(self, batches: Batches) -> Tensor:
        return batches.reward
