"""What a user might plug in."""

import os

import torch
from torch import nn

from headrace_learner.algorithms import Batches, Kit


class Noisy(nn.Module):
    """Has dropout, running statistics, a frozen layer and one that is never used."""

    def __init__(self, spaces):
        super().__init__()
        self.frozen, self.unused = nn.Linear(spaces.observation[0].size, 32).requires_grad_(False), nn.Linear(1, 1)
        self.layers = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(0.05), nn.Tanh())

    def forward(self, observation):
        return self.layers(self.frozen(observation))


class Scores(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, observation, mask):
        return self.network(observation)


class Regression:
    """The algorithm in docs/plugins.md."""

    def __init__(self, kit: Kit):
        self.network = kit.network(outputs=kit.spaces.action.n)
        self.optimiser = kit.optimiser("network", self.network)
        self.policy = Scores(self.network)
        self.kit, self.update = kit, kit.fast(self._update)

    def learn(self, batches: Batches):
        with self.kit.training():
            return torch.stack(
                list(map(self.update, batches.observation, batches.action, batches.reward, batches.weight))
            )

    def _update(self, observation, action, reward, weight):
        error = self.network(observation).gather(1, action[:, None])[:, 0] - reward
        self.optimiser.step((weight * error.square()).mean())
        return error.detach()


class Table(nn.Module):
    """Has no parameters, and holds its state as a plain attribute."""

    def __init__(self, kit):
        super().__init__()
        self.totals = kit.keep("totals", torch.zeros(kit.spaces.action.n))

    def forward(self, observation, mask):
        return self.totals + 0 * observation[:, :1]


class Tabular:
    def __init__(self, kit):
        self.policy = Table(kit)

    def learn(self, batches):
        self.policy.totals.index_add_(0, batches.action.flatten(), batches.reward.flatten())
        return batches.reward


class OneLoss(Regression):
    def learn(self, batches):
        return super().learn(batches).mean()


class Forgetful(Regression):
    def __init__(self, kit):
        super().__init__(kit)
        self.policy = Scores(kit.network(outputs=kit.spaces.action.n))


class Branching(Noisy):
    def forward(self, observation):
        return observation if observation.sum() > 0 else -observation


class FailsInRankOne(Regression):
    def learn(self, batches):
        if os.environ.get("RANK") == "1" and batches.reward.shape[1] > 100:
            raise MemoryError("too large a batch")
        return super().learn(batches)


def broken(spaces):
    return {}["width"]


def three_axes(spaces):
    return nn.Unflatten(1, (2, 2))


def doubled(steps):
    return {"raw": steps.reward, "again": steps.reward}
