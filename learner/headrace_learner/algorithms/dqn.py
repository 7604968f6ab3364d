"""Deep Q-learning with double estimates, a dueling head, n-step returns and importance weights."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from headrace_learner.algorithms.batches import Batches
from headrace_learner.algorithms.kit import BEHAVIOUR, Kit
from headrace_learner.algorithms.networks import Dueling


class Scores(nn.Module):
    """Q values or advantages, with −∞ for actions that are masked, or that the logs take too rarely in such a state."""

    def __init__(self, q: nn.Module, behaviour: nn.Module | None, closeness: float) -> None:
        super().__init__()
        self.q, self.behaviour, self._closeness = q, behaviour, closeness

    def forward(self, observation: Tensor, mask: Tensor) -> Tensor:
        layers: list[Callable[[Tensor], Tensor]] = list(self.q.children())
        if isinstance(layers[-1], Dueling):
            layers[-2:] = [partial(Dueling.advantages, layers[-2])]
        values = observation
        for layer in layers:
            values = layer(values)
        return values if self.behaviour is None else torch.where(self.allowed(observation, mask), values, -math.inf)

    def allowed(self, observation: Tensor, mask: Tensor) -> Tensor:
        if self.behaviour is None:
            return mask
        logits = torch.where(mask, self.behaviour(observation), -math.inf)
        return logits >= logits.amax(1, keepdim=True) + math.log(self._closeness)


class DQN:
    # Errors count in full up to this many reward scales. Any less, and rare large rewards would be undervalued.
    _error_limit = 10.0

    def __init__(self, kit: Kit) -> None:
        self._kit, settings, choices = kit, kit.settings, kit.spaces.action.n
        self.online = kit.network(choices + settings.dueling)
        if settings.dueling:
            self.online.append(Dueling(choices))
        self._optimiser = kit.optimiser("online", self.online)
        self._target = kit.target("target", self._optimiser)
        behaviour = kit.network(choices) if settings.closeness else None
        self._imitation = None if behaviour is None else kit.optimiser(BEHAVIOUR, behaviour)
        self.policy = Scores(self.online, behaviour, settings.closeness)
        self._run_update, self._run_imitate = kit.fast(self._update), kit.fast(self._imitate)
        self._run_targets = kit.by_batches(self._targets)

    def learn(self, batches: Batches) -> Tensor:
        count, size = batches.reward.shape
        # The targets of a whole round come from two large passes, not two small ones for each update.
        targets = self.targets(batches).unsqueeze(2)
        action, weight = batches.action.unsqueeze(2), (batches.weight / size).unsqueeze(2)
        with self._kit.training():
            errors = list(map(self._run_update, batches.observation, action, targets, weight))
            if self._imitation:
                for batch in zip(batches.observation, action, batches.mask, weight, strict=True):
                    self._run_imitate(*batch)
        self._target.follow(count)
        return torch.stack(errors).squeeze(2)

    def targets(self, batches: Batches) -> Tensor:
        return self._run_targets(batches.next_observation, batches.next_mask, batches.reward, batches.discount)

    @torch.no_grad()
    def _targets(self, following: Tensor, mask: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        observation = following.flatten(0, 1)
        values: Tensor = self._target.module(observation)
        picking = self.online(observation) if self._kit.settings.double else values
        allowed = self.policy.allowed(observation, mask.flatten(0, 1))
        best = torch.where(allowed, picking, -math.inf).argmax(1, keepdim=True)
        return reward + discount * values.gather(1, best).view_as(reward)

    def values(self, observation: Tensor) -> Tensor:
        values: Tensor = self.online(observation)
        return values.amax(1)

    def _update(self, observation: Tensor, action: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        value: Tensor = self.online(observation).gather(1, action)
        error = value.detach() - target
        # The Huber loss's gradient is the clipped error.
        self._optimiser.step(value, error.clamp(-self._error_limit, self._error_limit) * weight)
        return error

    def _imitate(self, observation: Tensor, action: Tensor, mask: Tensor, weight: Tensor) -> Tensor:
        assert self._imitation
        # An override may have been an action that the mask ruled out.
        logits = torch.where(mask.scatter(1, action, True), self._imitation.module(observation), -math.inf)
        likelihood = logits.log_softmax(1).gather(1, action)
        self._imitation.step(likelihood, -weight)
        return likelihood.detach()
