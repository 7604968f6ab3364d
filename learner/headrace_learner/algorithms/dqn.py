"""Deep Q-learning with double estimates, a dueling head, n-step returns and importance weights."""

import copy

import torch
from torch import Tensor

from headrace_learner.algorithms.adam import FlatAdam, flatten_parameters
from headrace_learner.algorithms.batches import Batches
from headrace_learner.algorithms.kernels import CUDA_GRAPH, CudaGraphed, Update
from headrace_learner.algorithms.networks import GreedyPolicy, q_network
from headrace_learner.settings import AlgorithmSettings
from headrace_schemas.spaces import Spaces


def q_targets(reward: Tensor, discount: Tensor, next_q: Tensor, selector_q: Tensor) -> Tensor:
    """`selector_q` picks the next action, and `next_q` values it."""
    return reward + discount * next_q.gather(-1, selector_q.argmax(-1, keepdim=True)).squeeze(-1)


class DQN:
    def __init__(self, spaces: Spaces, settings: AlgorithmSettings, device: torch.device, kernel: str) -> None:
        self._settings = settings
        self.online = q_network(spaces, settings).to(device)
        self._target = copy.deepcopy(self.online).requires_grad_(False)
        self.policy = GreedyPolicy(self.online)
        self._parameters = list(self.online.parameters())
        self._weights = flatten_parameters(self.online)
        self._target_weights = flatten_parameters(self._target)
        self._adam = FlatAdam(self._weights, settings.learning_rate)
        self._run_update: Update = self._update
        if kernel == CUDA_GRAPH:
            self._run_update = CudaGraphed(self._update, self.state().values())

    def state(self) -> dict[str, Tensor]:
        """The live tensors that training changes. Copy into them to restore."""
        return {
            "online": self._weights,
            "target": self._target_weights,
            "adam_mean": self._adam.mean,
            "adam_square": self._adam.square,
        }

    def learn(self, batches: Batches, updates_done: int) -> tuple[Tensor, Tensor]:
        """Run one update on each batch. Returns every step's error, and the mean loss."""
        count, size = batches.reward.shape
        # The targets of a whole round come from two large passes, not two small ones for each update.
        targets = self.targets(batches)
        inputs = zip(
            batches.observation,
            batches.action.unsqueeze(2),
            targets.unsqueeze(2),
            (batches.weight / size).unsqueeze(2),
            self._adam.step_sizes(updates_done, count),
            strict=True,
        )
        errors = torch.stack([self._run_update(*batch) for batch in inputs]).squeeze(2)
        self._target_weights.lerp_(self._weights, 1 - (1 - self._settings.target_rate) ** count)
        return errors, torch.nn.functional.huber_loss(errors, torch.zeros_like(errors))

    @torch.no_grad()
    def targets(self, batches: Batches) -> Tensor:
        shape = batches.reward.shape
        observation = batches.next_observation.flatten(0, 1)
        next_q = self._target(observation).unflatten(0, shape)
        selector_q = self.online(observation).unflatten(0, shape) if self._settings.double else next_q
        return q_targets(batches.reward, batches.discount, next_q, selector_q)

    def _update(self, observation: Tensor, action: Tensor, target: Tensor, weight: Tensor, step_size: Tensor) -> Tensor:
        value: Tensor = self.online(observation).gather(1, action)
        error = value.detach() - target
        # The Huber loss's gradient is the clipped error, so the loss itself needs no graph.
        gradients = torch.autograd.grad(value, self._parameters, error.clamp(-1, 1) * weight)
        self._adam.step(gradients, step_size)
        return error
