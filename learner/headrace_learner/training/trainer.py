"""Rounds of training. What a trainer holds depends only on its recipe and on the calls made to it."""

import math

import numpy as np
import torch

from headrace_learner.algorithms.dqn import DQN
from headrace_learner.algorithms.kernels import CUDA_GRAPH, EAGER
from headrace_learner.replay.rotation import RowSource
from headrace_learner.replay.working_set import WorkingSet
from headrace_learner.settings import Recipe
from headrace_learner.training.snapshot import Progress, Snapshot
from headrace_schemas.errors import HeadraceError
from headrace_schemas.spaces import Spaces
from headrace_schemas.steps import Steps, ends_episode


class DivergedError(HeadraceError):
    """The trainer's state is no longer finite, and must be neither published nor saved."""


class Trainer:
    """`source` gives admitted steps back by number. By default a GPU runs updates in a CUDA graph."""

    def __init__(
        self,
        spaces: Spaces,
        recipe: Recipe,
        device: torch.device,
        source: RowSource,
        kernel: str | None = None,
    ) -> None:
        self.spaces, self.recipe, self.device = spaces, recipe, device
        self.kernel = kernel or (CUDA_GRAPH if device.type == "cuda" else EAGER)
        torch.set_num_threads(recipe.training.threads)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            self.algorithm = DQN(spaces, recipe.algorithm, device, self.kernel)
        self.working_set = WorkingSet(spaces, recipe.replay, device, source)
        self.episodes = self.updates = 0
        self._credit = 0.0

    @property
    def steps(self) -> int:
        return self.working_set.end

    @property
    def progress(self) -> Progress:
        return Progress(self.working_set.first, self.steps, self.episodes, self.updates, self._credit)

    def owed(self, steps: int) -> int:
        """The updates that may run once `steps` have been admitted."""
        return int(self._credit_at(steps)) if steps >= self.recipe.training.min_steps else 0

    def steps_for(self, updates: int) -> int | None:
        """The step count at which this many updates are owed; None if training is switched off."""
        training = self.recipe.training
        if not training.replay_ratio:
            return None
        return max(training.min_steps, self.steps + math.ceil((updates - self._credit) / training.replay_ratio))

    def _credit_at(self, steps: int) -> float:
        """Credit is earned step by step, so a changed ratio applies only to new steps.

        It is capped, so that steps which were evicted unseen are not made up for by overfitting the rest.
        """
        training = self.recipe.training
        most = max(training.replay_ratio * self.recipe.replay.capacity, training.round_updates)
        earned = self._credit + training.replay_ratio * (steps - self.steps)
        return min(earned, most) if training.replay_ratio else 0.0

    def admit(self, steps: Steps) -> None:
        self._credit = self._credit_at(self.steps + len(steps))
        self.episodes += int(ends_episode(steps).sum())
        self.working_set.admit(steps)

    def train(self, updates: int) -> float:
        """Run one round's updates, and return their mean loss."""
        settings = self.recipe.algorithm
        # Seeded by the update count, so there is no generator state to lose, and every device draws alike.
        generator = np.random.default_rng([self.recipe.seed, self.updates])
        slots, weights = self.working_set.draw(generator.random((updates, settings.batch_size)))
        batches = self.working_set.table.gather(slots, weights, settings.n_step, settings.gamma)
        errors, loss = self.algorithm.learn(batches, self.updates)
        self.working_set.prioritize(slots, errors)
        self.updates += updates
        self._credit -= updates
        sums = torch.stack([loss, *(tensor.sum() for tensor in self.algorithm.state().values())]).tolist()
        if not all(map(math.isfinite, sums)):
            raise DivergedError(f"the loss or the weights stopped being finite by update {self.updates}")
        return float(sums[0])

    def snapshot(self) -> Snapshot:
        algorithm = {name: tensor.to("cpu", copy=True).numpy() for name, tensor in self.algorithm.state().items()}
        return Snapshot(self.progress, algorithm, self.working_set.state())

    def restore(self, snapshot: Snapshot) -> None:
        for name, tensor in self.algorithm.state().items():
            tensor.copy_(torch.tensor(snapshot.algorithm[name]))
        progress = snapshot.progress
        self.episodes, self.updates, self._credit = progress.episodes, progress.updates, progress.credit
        self.working_set.restore(range(progress.first_step, progress.steps), snapshot.replay)
