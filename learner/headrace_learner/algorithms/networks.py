"""The default Q network, and the policy that it implies."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from headrace_learner.settings import AlgorithmSettings
from headrace_schemas.spaces import Spaces


class Dueling(nn.Module):
    """Turns (value, advantages) into value + advantage − mean advantage."""

    mix: Tensor

    def __init__(self, actions: int) -> None:
        super().__init__()
        self.register_buffer("mix", torch.tensor([[1.0]] + [[-1 / actions]] * actions))

    def forward(self, heads: Tensor) -> Tensor:
        # One product gives value − mean advantage, in fewer operations than a slice and a mean.
        return heads[:, 1:] + heads @ self.mix


def q_network(spaces: Spaces, settings: AlgorithmSettings) -> nn.Module:
    widths = [spaces.observation_size, *settings.hidden]
    layers: list[nn.Module] = []
    if not spaces.observation_shape:
        layers.append(nn.Unflatten(0, (-1, 1)))
    elif len(spaces.observation_shape) > 1:
        layers.append(nn.Flatten())
    for inputs, outputs in pairwise(widths):
        layers.append(nn.Linear(inputs, outputs))
        if settings.layer_norm:
            layers.append(nn.LayerNorm(outputs))
        layers.append(nn.ReLU(inplace=True))
    layers.append(nn.Linear(widths[-1], spaces.action.n + settings.dueling))
    if settings.dueling:
        layers.append(Dueling(spaces.action.n))
    return nn.Sequential(*layers)


class GreedyPolicy(nn.Module):
    def __init__(self, q: nn.Module) -> None:
        super().__init__()
        self.q = q

    def forward(self, observation: Tensor) -> Tensor:
        values: Tensor = self.q(observation)
        return values.argmax(1)
