"""The module that becomes a version: raw observations in, actions in the user's own units out."""

import math

import torch
from torch import Tensor, nn

from headrace_learner.algorithms.inputs import Inputs
from headrace_schemas.actions import bounds_of
from headrace_schemas.spaces import Space


class DiscretePolicy(nn.Module):
    def __init__(self, inputs: Inputs, scores: nn.Module, broadcasts: bool) -> None:
        """If `scores` `broadcasts` one mask over a batch by itself, the export is five operators shorter."""
        super().__init__()
        self._broadcasts = broadcasts
        self.inputs, self.scores = inputs, scores

    def forward(self, *given: Tensor) -> Tensor:
        """Each part of the observation, then a mask for each, or one for all."""
        return self.masked_scores(*given).argmax(1)

    def masked_scores(self, *given: Tensor) -> Tensor:
        *raw, mask = given
        observation = self.inputs(raw)
        mask = mask if self._broadcasts else mask.expand(observation.shape[0], -1)
        return torch.where(mask, self.scores(observation, mask), -math.inf)


class _Bounds(nn.Module):
    middle: Tensor
    radius: Tensor
    inner_low: Tensor
    inner_high: Tensor

    def __init__(self, action: Space) -> None:
        super().__init__()
        for name in ("middle", "radius", "inner_low", "inner_high"):
            self.register_buffer(name, torch.tensor(getattr(bounds_of(action), name).astype(action.dtype)))

    def forward(self, unit: Tensor) -> Tensor:
        action = self.middle + self.radius * unit.reshape(-1, *self.middle.shape).to(self.middle.dtype)
        return action.maximum(self.inner_low).minimum(self.inner_high)


class BoxPolicy(nn.Module):
    def __init__(self, inputs: Inputs, unit_actions: nn.Module, action: Space) -> None:
        super().__init__()
        self.inputs, self.unit_actions, self.bounds = inputs, unit_actions, _Bounds(action)

    def forward(self, *raw: Tensor) -> Tensor:
        action: Tensor = self.bounds(self.unit_actions(self.inputs(list(raw))))
        return action
