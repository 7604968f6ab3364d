"""The layers that follow an encoder."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from headrace_learner.settings import AlgorithmSettings


def hidden_layers(inputs: int, outputs: int, settings: AlgorithmSettings) -> nn.Sequential:
    widths, layers = [inputs, *settings.hidden], nn.Sequential()
    for narrow, wide in pairwise(widths):
        layers.append(nn.Linear(narrow, wide))
        if settings.layer_norm:
            layers.append(nn.LayerNorm(wide))
        layers.append(nn.ReLU(inplace=True))
    return layers.append(nn.Linear(widths[-1], outputs))


class Dueling(nn.Module):
    """Turns (value, advantages) into value + advantage − mean advantage."""

    mix: Tensor

    def __init__(self, actions: int) -> None:
        super().__init__()
        self.register_buffer("mix", torch.tensor([[1.0]] + [[-1 / actions]] * actions))

    def forward(self, heads: Tensor) -> Tensor:
        # One product gives value − mean advantage, in fewer operations than a slice and a mean.
        return heads[:, 1:] + heads @ self.mix

    @staticmethod
    def advantages(layer: Any, features: Tensor) -> Tensor:
        """They rank actions just as the values do. An export cuts the `layer` once, and not each action's heads."""
        return functional.linear(features, layer.weight[1:], layer.bias[1:])


class TwinCritics(nn.Module):
    """Two networks of features and an action, run as one batched product. Gives (2, batch size) values."""

    def __init__(self, inputs: int, settings: AlgorithmSettings) -> None:
        super().__init__()
        self._layer_norm = settings.layer_norm
        self._depth = len(settings.hidden) + 1
        for layer, (narrow, wide) in enumerate(pairwise([inputs, *settings.hidden, 1])):
            for name, rows in (("weight", narrow), ("bias", 1)):
                values = torch.empty(2, rows, wide).uniform_(-(narrow**-0.5), narrow**-0.5)
                self.register_parameter(f"{name}{layer}", nn.Parameter(values))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        values = torch.cat([features, action], 1).expand(2, -1, -1)
        for layer in range(self._depth):
            if layer:
                values = (functional.layer_norm(values, values.shape[2:]) if self._layer_norm else values).relu_()
            values = torch.baddbmm(getattr(self, f"bias{layer}"), values, getattr(self, f"weight{layer}"))
        return values.squeeze(2)
