"""Rounds of training. What a trainer holds depends only on its recipe and on the calls made to it."""

import math

import numpy as np
import torch
from msgspec.structs import replace

from headrace_learner.algorithms.assembly import Assembly
from headrace_learner.algorithms.batches import RawBatches
from headrace_learner.algorithms.kernels import COMPILED, CUDA_GRAPH, EAGER, Library
from headrace_learner.ranks.group import Group
from headrace_learner.ranks.pool import Pool
from headrace_learner.ranks.seat import ALONE
from headrace_learner.replay.rotation import RowSource
from headrace_learner.replay.working_set import WorkingSet
from headrace_learner.settings import Recipe
from headrace_learner.shaping import Shaper
from headrace_learner.training.phases import Phases
from headrace_learner.training.snapshot import Progress, Snapshot
from headrace_schemas.errors import HeadraceError
from headrace_schemas.spaces import Spaces
from headrace_schemas.steps import Steps, ends_episode, observations

_REFIT_UPDATES, _PROBE_STEPS = 256, 64
# A fit sees up to this many steps, and fewer if they are wide.
_REFIT_STEPS, _LEAST_REFIT_STEPS, _REFIT_VALUES = 2048, 256, 2**20
# A round with large observations is gathered in slices of about this many values.
_SLICE_VALUES = 2**22
_WIDEST_COMPILED = 2048
# Of credit, which ranks spend in fractions.
_ROUNDING = 1e-6


class DivergedError(HeadraceError):
    """The trainer's state is no longer finite, and must be neither published nor saved."""


class Trainer:
    """`source` gives admitted steps back by number. By default a lone GPU runs updates in a CUDA graph.

    In a `group`, each rank draws its share of every batch from its own steps, and all end up with the same weights.
    """

    def __init__(
        self,
        spaces: Spaces,
        recipe: Recipe,
        device: torch.device,
        source: RowSource,
        kernel: str | None = None,
        group: Group | None = None,
    ) -> None:
        self._pool = Pool(group, device) if group and group.seat.ranks > 1 else None
        self._seat, self._others = group.seat if group else ALONE, Progress()
        self.spaces, self.recipe, self.device = spaces, recipe.for_spaces(spaces), device
        self.kernel = kernel or (CUDA_GRAPH if device.type == "cuda" and not self._pool else EAGER)
        torch.set_num_threads(recipe.training.threads)
        torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False
        self.assembly = Assembly(spaces, self.recipe, device, self.kernel, self._pool.average if self._pool else None)
        self.shaper = Shaper(spaces, recipe.rewards) if recipe.rewards.function else None
        self.working_set = WorkingSet(spaces, self.recipe.replay, device, source, self.shaper)
        self._step_values = sum(space.size for space in spaces.observation) + spaces.action.n
        self.episodes = self.updates = self._pretrain_from = 0
        self._credit, self._masked = 0.0, False
        self.phases = Phases()
        self.probe: Steps | None = None
        """A few of the last steps admitted, to try each version on."""
        self.libraries: dict[int, Library] = {}
        """For the kit's fast paths, by their place."""

    @property
    def compilable(self) -> bool:
        """Convolutions and huge layers gain nothing by it. Nothing shows what a plug-in depends on."""
        settings, images = self.recipe.algorithm, any(space.image_shape for space in self.spaces.observation)
        if images or settings.uses_plugins or max([self._step_values, *settings.hidden]) > _WIDEST_COMPILED:
            return False
        # Threads would add up an embedding's gradient in any order, and no version could be rebuilt.
        racing = self.recipe.training.threads > 1 and any(space.n for space in self.spaces.observation)
        return self.device.type == "cpu" and not (self._pool or racing)

    def use(self, kernel: str) -> None:
        """Switch between eager updates and `libraries`, between rounds."""
        self.kernel = kernel
        for place, path in enumerate(self.assembly.kit.paths):
            path.use(self.libraries.get(place) if kernel == COMPILED else None, self.assembly.state)

    @property
    def steps(self) -> int:
        return self.working_set.end

    @property
    def progress(self) -> Progress:
        counts = self.working_set.first, self.steps, self.episodes, self.updates
        return Progress(
            *counts, self._credit, self._masked, self.shaper.identity if self.shaper else None, self._pretrain_from
        )

    @property
    def overall(self) -> Progress:
        """Of all ranks, as last heard."""
        return Progress.of([self.progress, self._others])

    def hear(self, ranks: list[Progress]) -> None:
        """Take in every rank's `progress`, before a round."""
        if self._pool:
            self._others = Progress.of(ranks[: self._seat.rank] + ranks[self._seat.rank + 1 :])
            self._pool.weigh([one.steps - one.first_step for one in ranks])

    @property
    def pretraining(self) -> int:
        """The updates left before weights may become a version."""
        wanted = self.recipe.training.pretrain_updates
        return max(0, self._pretrain_from + wanted - self.updates)

    @property
    def releasable(self) -> bool:
        """Pretraining counts only if it had steps that it could use."""
        return not self.recipe.training.pretrain_updates or (not self.pretraining and self.assembly.fitted)

    def owed(self, steps: int) -> int:
        """The updates that may run once all ranks together have admitted `steps`."""
        training, others = self.recipe.training, self._others
        if steps < training.min_steps or not training.replay_ratio:
            return 0
        credit = self._earned(self._credit + others.credit, steps - self.steps - others.steps, self._seat.ranks)
        return max(int(credit + _ROUNDING), self.pretraining)

    def steps_for(self, updates: int) -> int | None:
        """The step count at which this many updates are owed; None if training is switched off."""
        training, overall = self.recipe.training, self.overall
        if not training.replay_ratio:
            return None
        return max(training.min_steps, overall.steps + math.ceil((updates - overall.credit) / training.replay_ratio))

    def _earned(self, credit: float, new_steps: int, stores: int = 1) -> float:
        """Credit is earned step by step, so a changed ratio applies only to new steps.

        It is capped, so that steps which were evicted unseen are not made up for by overfitting the rest.
        """
        training = self.recipe.training
        most = stores * max(training.replay_ratio * self.recipe.replay.capacity, training.round_updates)
        return min(credit + training.replay_ratio * new_steps, most) if training.replay_ratio else 0.0

    def admit(self, steps: Steps) -> None:
        self._credit = self._earned(self._credit, len(steps))
        self.episodes += int(ends_episode(steps).sum())
        self._masked = self._masked or (self.spaces.discrete and bool(steps["mask"].any()))
        self.working_set.admit(steps)
        self.probe = steps[-_PROBE_STEPS:].copy() if len(steps) else self.probe

    def train(self, updates: int) -> float:
        """Run one round's updates, and return their mean loss."""
        settings = self.recipe.algorithm
        # Seeded by the update count, so there is no generator state to lose, and every device draws alike.
        generator = np.random.default_rng([self.recipe.seed, self.updates])
        self._seed_torch(int(generator.integers(2**63)))
        if (self.updates + updates) // _REFIT_UPDATES > self.updates // _REFIT_UPDATES or not self.assembly.fitted:
            count = min(max(_REFIT_VALUES // self._step_values, _LEAST_REFIT_STEPS), _REFIT_STEPS)
            sample = self._gather(*self.working_set.draw_uniformly(generator.random((1, count))))
            self.assembly.refit(self._pool.sample(sample) if self._pool else sample)
        rank, ranks = self._seat
        size = -(-settings.batch_size // ranks)
        slots, weights = self.working_set.draw(generator.random((rank + 1, updates, size))[rank])
        each = max(1, _SLICE_VALUES // (self._step_values * size))
        slices = [slice(start, start + each) for start in range(0, updates, each)]
        errors = torch.cat([self._learn(self._gather(slots[part], weights[part])) for part in slices])
        self.working_set.prioritize(slots, errors)
        self._spend(updates)
        loss, state = torch.nn.functional.huber_loss(errors, torch.zeros_like(errors)), self.assembly.state.values()
        sums = torch.stack([loss, *(tensor.sum().float() for tensor in state)])
        if self._pool:
            sums = self._pool.settle(sums, list(state))
        if not all(map(math.isfinite, figures := sums.tolist())):
            raise DivergedError(f"the loss or the weights stopped being finite by update {self.updates}")
        return float(figures[0])

    def _spend(self, updates: int) -> None:
        """Each rank pays in proportion to its credit."""
        self.updates += updates
        if credit := self._credit + self._others.credit:
            self._credit = max(0.0, self._credit - updates * (self._credit / credit))
            self._others = replace(self._others, credit=max(0.0, credit - updates - self._credit))

    def q_values(self) -> dict[str, float]:
        if self.probe is None:
            return {}
        parts = observations(self.probe, "observation")
        return self.assembly.q_values([torch.from_numpy(part).to(self.device) for part in parts])

    def _learn(self, batches: RawBatches) -> torch.Tensor:
        with self.phases("update"):
            return self.assembly.learn(batches)

    def _gather(self, slots: torch.Tensor, weights: torch.Tensor) -> RawBatches:
        return self.working_set.table.gather(slots, weights, self.recipe.algorithm.n_step, self.recipe.algorithm.gamma)

    def _seed_torch(self, seed: int) -> None:
        """For SAC's noise, and for whatever a plug-in draws, such as dropout."""
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index or 0].manual_seed(seed)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.progress, self.assembly.save(), self.working_set.state())

    def restore(self, snapshot: Snapshot) -> None:
        """Stored rewards are raw, so each step gets the reward that this trainer's function gives it."""
        whole = self.assembly.load(snapshot.algorithm) and self.assembly.fitted
        progress, replay = snapshot.progress, snapshot.replay
        self.episodes, self.updates, self._credit = progress.episodes, progress.updates, progress.credit
        self._masked, self._pretrain_from = progress.masked, progress.pretrain_from if whole else progress.updates
        if progress.reward_function != self.progress.reward_function:
            # What was learned of the old rewards has to be unlearned, so the steps held count as new again.
            replay = {name: value for name, value in replay.items() if "priorit" not in name}
            self._credit = self.recipe.training.replay_ratio * (progress.steps - progress.first_step)
            self.assembly.forget_rewards()
        self.working_set.restore(range(progress.first_step, progress.steps), replay)
