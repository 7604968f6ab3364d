"""Soft actor-critic with twin critics, an automatic temperature, n-step returns and importance weights."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from headrace_learner.algorithms.batches import Batches
from headrace_learner.algorithms.kit import BEHAVIOUR, Kit
from headrace_learner.algorithms.networks import TwinCritics, hidden_layers

_ACTOR_EVERY = 2
_FIRST_TEMPERATURE = 0.1
_LOG_STD_RANGE = -8.0, 1.0
_ERROR_LIMIT = 10.0
# Less scatter than this, on the scale from −1 to 1, is taken for a network's error of fit.
_LEAST_SCATTER = 0.02
_MOST_LEAN = 3.0
_IMITATION_SMOOTHING = 4


def _median(values: Tensor) -> Tensor:
    return values.sort(0).values[len(values) // 2]


def squashed_sample(heads: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """An action from the tanh of a Gaussian, whose means and then log deviations are `heads`; and its log density."""
    mean, log_std = heads.chunk(2, 1)
    log_std = log_std.clamp(*_LOG_STD_RANGE)
    drawn = torch.addcmul(mean, log_std.exp(), noise)
    # log(1 − tanh² x) is 2 (log 2 − x − softplus(−2x)), which stays finite where tanh rounds to 1.
    varying = 2 * (drawn + functional.softplus(-2 * drawn)) - log_std
    constant = -0.5 * noise.square() - (0.5 * math.log(2 * math.pi) + 2 * math.log(2))
    return drawn.tanh(), (varying + constant).sum(1)


class Critic(nn.Module):
    """Only the critics train the encoder. The actor reads its features."""

    def __init__(self, kit: Kit) -> None:
        super().__init__()
        self.encoder = kit.encoder()
        self.twins = TwinCritics(self.encoder.width + kit.spaces.action.size, kit.settings)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        values: Tensor = self.twins(self.encoder(observation), action)
        return values


class Mode(nn.Module):
    def __init__(self, encoder: nn.Module, actor: nn.Module, size: int) -> None:
        super().__init__()
        self.encoder, self.actor, self._size = encoder, actor, size

    def forward(self, observation: Tensor) -> Tensor:
        heads: Tensor = self.actor(self.encoder(observation))
        return heads[:, : self._size].tanh()


class SAC:
    def __init__(self, kit: Kit) -> None:
        self._kit, self._size, self._closeness = kit, kit.spaces.action.size, kit.settings.closeness
        self.critic = Critic(kit)
        self.actor = hidden_layers(self.critic.encoder.width, 2 * self._size, kit.settings)
        self._temperature = nn.ParameterList([torch.tensor(math.log(_FIRST_TEMPERATURE))])
        self._critic_optimiser = kit.optimiser("critic", self.critic)
        self._target = kit.target("target", self._critic_optimiser)
        self._actor_optimiser = kit.optimiser("actor", nn.ModuleList([self.actor, self._temperature]))
        # A trailing average of the actor acts, since it carries less of the last batches' noise.
        rate = kit.settings.target_rate / (_IMITATION_SMOOTHING if self._closeness else 1)
        self._average = kit.target("average", self._actor_optimiser, rate)
        self.policy = Mode(
            self._target.module.get_submodule("encoder"), self._average.module.get_submodule("0"), self._size
        )
        self._run_critic, self._run_actor = kit.fast(self._update_critic), kit.fast(self._update_actor)
        self._run_targets = kit.by_batches(self._targets)
        if self._closeness:
            behaviour = hidden_layers(self.critic.encoder.width, self._size, kit.settings)
            self._imitation, self._run_actor = kit.optimiser(BEHAVIOUR, behaviour), kit.fast(self._update_close_actor)

    @property
    def log_temperature(self) -> Tensor:
        value: Tensor = self._temperature[0]
        return value

    def learn(self, batches: Batches) -> Tensor:
        count, size = batches.reward.shape
        # Drawn on the CPU, so that every device sees the same numbers.
        noise = torch.randn(2, *batches.action.shape, device="cpu").to(self._kit.device)
        targets, weight = self.targets(batches, noise[0]), batches.weight / size
        actor_inputs, errors = batches.action if self._closeness else noise[1], []
        with self._kit.training():
            for number, observation in enumerate(batches.observation):
                errors.append(self._run_critic(observation, batches.action[number], targets[number], weight[number]))
                if self._closeness or number % _ACTOR_EVERY == 0:
                    self._run_actor(observation, actor_inputs[number], weight[number])
        self._target.follow(count)
        self._average.follow(count)
        return torch.stack(errors).mean(1)

    def targets(self, batches: Batches, noise: Tensor) -> Tensor:
        return self._run_targets(batches.next_observation, noise, batches.reward, batches.discount)

    @torch.no_grad()
    def _targets(self, following: Tensor, noise: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        observation = following.flatten(0, 1)
        if self._closeness:
            value: Tensor = self._target.module(observation, self.policy(observation)).amin(0)
        else:
            action, log_density = squashed_sample(self.actor(self.critic.encoder(observation)), noise.flatten(0, 1))
            value = self._target.module(observation, action).amin(0) - self.log_temperature.exp() * log_density
        return reward + discount * value.view_as(reward)

    def values(self, observation: Tensor) -> Tensor:
        values: Tensor = self.critic(observation, self.policy(observation))
        return values.amin(0)

    def _update_critic(self, observation: Tensor, action: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        values: Tensor = self.critic(observation, action)
        errors = values.detach() - target
        self._critic_optimiser.step(values, errors.clamp(-_ERROR_LIMIT, _ERROR_LIMIT) * weight)
        return errors

    def _update_actor(self, observation: Tensor, noise: Tensor, weight: Tensor) -> Tensor:
        features = self._features(observation)
        action, log_density = squashed_sample(self.actor(features), noise)
        value = self.critic.twins(features, action).amin(0)
        # The temperature rises while the entropy is below −1 for each of the action's values, and falls above it.
        excess_entropy = ((self._size - log_density.detach()) * weight).sum()
        self._actor_optimiser.step(
            [value, log_density, self.log_temperature],
            [-weight, self.log_temperature.detach().exp() * weight, excess_entropy],
        )
        return excess_entropy

    def _update_close_actor(self, observation: Tensor, logged: Tensor, weight: Tensor) -> Tensor:
        """Imitates the logs, and leans towards value by up to a multiple of how far they scatter.

        Logs that always act alike say nothing of other actions, and are then only imitated. The scatter is a
        median, so that misfits at a rule's sharp edges do not pass for variety.
        """
        features, weight = self._features(observation), weight.unsqueeze(1)
        usual, action = self._imitation.module(features).tanh(), self.actor(features)[:, : self._size].tanh()
        residual = usual.detach() - logged
        scatter = _median(residual.abs())
        self._imitation.step(usual, residual.sign() * weight)
        tried = action.detach().requires_grad_()
        [slope] = torch.autograd.grad(self.critic.twins(features, tried).amin(0).sum(), tried)
        reach = _MOST_LEAN * (1 - self._closeness) * (scatter - _LEAST_SCATTER).clamp(min=0)
        miss: Tensor = action.detach() - logged - reach * slope / (slope.abs() + _median(slope.abs()) + 1e-20)
        self._actor_optimiser.step(action, miss * weight)
        return miss

    @torch.no_grad()
    def _features(self, observation: Tensor) -> Tensor:
        features: Tensor = self.critic.encoder(observation)
        return features
