"""An algorithm with the normalisation around it: every tensor that a checkpoint holds and a version is made from."""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from headrace_learner import plugins
from headrace_learner.algorithms import scales
from headrace_learner.algorithms.bandit import Bandit
from headrace_learner.algorithms.batches import BatchesOf, RawBatches
from headrace_learner.algorithms.dqn import DQN
from headrace_learner.algorithms.inputs import Inputs
from headrace_learner.algorithms.kernels import EAGER
from headrace_learner.algorithms.kit import BEHAVIOUR, Algorithm, Kit
from headrace_learner.algorithms.optimiser import Average
from headrace_learner.algorithms.policy import BoxPolicy, DiscretePolicy
from headrace_learner.algorithms.sac import SAC
from headrace_learner.settings import Recipe
from headrace_schemas.errors import HeadraceError
from headrace_schemas.spaces import Spaces

_BUILT_IN: dict[str, Callable[[Kit], Algorithm]] = {"dqn": DQN, "sac": SAC, "bandit": Bandit}
_CPU = torch.device("cpu")
# After its first few, a fit moves the normalisation this share of the way, so that the networks can follow.
_LEAST_SHARE = 0.1


class Assembly:
    def __init__(
        self,
        spaces: Spaces,
        recipe: Recipe,
        device: torch.device = _CPU,
        kernel: str = EAGER,
        average: Average | None = None,
    ) -> None:
        self.spaces, self.settings, self.device = spaces, recipe.for_spaces(spaces).algorithm, device
        self.kit = kit = Kit(spaces, self.settings, device, kernel, average)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            self.algorithm = _build(kit)
        self.inputs = Inputs(spaces).to(device)
        for name, buffer in self.inputs.named_buffers():
            kit.keep(f"inputs.{name}", buffer)
        self._centre, self._gain, self._fits, self._value_fits = (
            kit.keep(f"scales.{name}", torch.zeros((), dtype=torch.float64))
            for name in ("value_centre", "value_gain", "fits", "value_fits")
        )
        self.state = kit.state
        self.policy: nn.Module = (
            DiscretePolicy(self.inputs, self.algorithm.policy, self.settings.name in _BUILT_IN)
            if spaces.discrete
            else BoxPolicy(self.inputs, self.algorithm.policy, spaces.action).to(device)
        )

    @property
    def fitted(self) -> bool:
        return bool(self._value_fits)

    def refit(self, sample: RawBatches) -> None:
        """Move the normalisation towards that of a uniform sample."""
        self.inputs.refit([part[0] for part in sample.observation], _next_share(self._fits))
        if (usable := sample.weight > 0).any():
            fit = scales.fit_values(sample.reward[usable], sample.discount[usable])
            scales.approach(self._centre, self._gain, fit, _next_share(self._value_fits))

    def forget_rewards(self) -> None:
        """The next fit replaces the scale of values, instead of moving it."""
        self._value_fits.zero_()

    def learn(self, raw: RawBatches) -> Tensor:
        """Run one update on each batch, and return every step's error."""
        observation, following = (
            self.inputs([part.flatten(0, 1) for part in parts]).unflatten(0, raw.reward.shape)
            for parts in (raw.observation, raw.next_observation)
        )
        reward = ((raw.reward - (1 - raw.discount) * self._centre) * self._value_gain()).float()
        batches = BatchesOf(observation, raw.action, reward, raw.discount.float(), following, *raw[5:])
        name = str(self.settings.name)
        with nullcontext() if name in _BUILT_IN else plugins.blamed("algorithm.name", name):
            errors = self.algorithm.learn(batches)
            if getattr(errors, "shape", None) != reward.shape:
                raise TypeError(f"expected learn to return an error for each step, in shape {list(reward.shape)}")
        return errors.detach() * (raw.weight > 0)

    @torch.no_grad()
    def q_values(self, raw: list[Tensor]) -> dict[str, float]:
        """Of the best action at some observations, in the units of rewards. A plug-in algorithm gives none."""
        if not (isinstance(self.algorithm, DQN | SAC) and self.fitted):
            return {}
        values = self.algorithm.values(self.inputs(raw)).double() / self._value_gain() + self._centre
        return {"mean": values.mean().item(), "max": values.max().item()}

    def _value_gain(self) -> Tensor:
        """Until rewards have varied, their size stands in for their spread."""
        return torch.where(self._gain > 0, self._gain, torch.where(self._centre != 0, 1 / self._centre.abs(), 1))

    def save(self) -> dict[str, np.ndarray]:
        return {name: tensor.to("cpu", copy=True).numpy() for name, tensor in self.state.items()}

    def load(self, saved: dict[str, np.ndarray]) -> bool:
        """Returns whether all was there. A checkpoint lacks the model of the logs if `closeness` was 0."""
        for name, tensor in self.state.items():
            if name not in saved and name.startswith(f"{BEHAVIOUR}."):
                continue
            if name not in saved or saved[name].shape != tensor.shape:
                held = list(saved[name].shape) if name in saved else "none"
                raise HeadraceError(
                    f"the checkpoint does not fit the networks: for {name} they need shape {list(tensor.shape)}, and "
                    f"it has {held}. Change the plug-in's code back, or start a new loop under another name."
                )
            tensor.copy_(torch.tensor(saved[name]))
        return self.state.keys() <= saved.keys()


def _next_share(fits: Tensor) -> float:
    return max(1 / fits.add_(1).item(), _LEAST_SHARE)


def _build(kit: Kit) -> Algorithm:
    if (name := str(kit.settings.name)) in _BUILT_IN:
        return _BUILT_IN[name](kit)
    make = plugins.load("algorithm.name", name).target
    with plugins.blamed("algorithm.name", name):
        algorithm: Algorithm = make(kit)
        if not (isinstance(algorithm.policy, nn.Module) and callable(algorithm.learn)):
            raise TypeError("expected a torch module in `policy`, and a method `learn`")
        kept = {tensor.untyped_storage().data_ptr() for tensor in kit.state.values()}
        _declare_buffers(algorithm.policy, kept)
        for key, tensor in algorithm.policy.eval().state_dict().items():
            if tensor.untyped_storage().data_ptr() not in kept:
                raise TypeError(f"policy.{key} would miss checkpoints: give its module to kit.optimiser")
    return algorithm


def _declare_buffers(policy: nn.Module, kept: set[int]) -> None:
    """Only what is in a policy's state dict is refilled for each version. Any other tensor would stay as it began."""
    for module in policy.modules():
        for name, value in [*vars(module).items(), *module.named_buffers(recurse=False)]:
            if isinstance(value, Tensor) and value.untyped_storage().data_ptr() in kept:
                delattr(module, name)
                module.register_buffer(name, value)
