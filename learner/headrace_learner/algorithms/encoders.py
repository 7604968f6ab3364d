"""From a normalised observation to the features that the hidden layers take."""

from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor, nn

from headrace_learner import plugins
from headrace_schemas.spaces import Space, Spaces

_EMBEDDING_WIDTH = 32
_IMAGE_WIDTH = 64


class Encoder(nn.Module):
    """`network` names the user's own, which then replaces the default for every part."""

    def __init__(self, spaces: Spaces, network: str | None) -> None:
        super().__init__()
        self._spaces, self._cuts = spaces, spaces.observation if network else _with_runs_joined(spaces.observation)
        self._edges = [0, *accumulate(space.size for space in self._cuts)]
        self.own: nn.Module | None = None
        self.parts = nn.ModuleList()
        if not network and any(map(_is_encoded, self._cuts)):
            self.parts.extend(map(_default_part, self._cuts))
        self.width = self._build(network) if network else self._trial().shape[1]

    def forward(self, observation: Tensor) -> Tensor:
        if self.own is None and not self.parts:
            return observation
        columns = [observation[:, start:end] for start, end in pairwise(self._edges)]
        parts = list(map(_shaped, columns, self._cuts))
        if self.own is None:
            return torch.cat([encode(part) for encode, part in zip(self.parts, parts, strict=True)], 1)
        given = dict(zip(self._spaces.input_names, parts, strict=True)) if self._spaces.is_dict else parts[0]
        features: Tensor = self.own(given)
        return features

    def _build(self, network: str) -> int:
        make = plugins.load("algorithm.network", network).target
        with plugins.blamed("algorithm.network", network):
            self.own = own = make(self._spaces)
            if not isinstance(own, nn.Module):
                raise TypeError(f"expected a torch.nn.Module, got {type(own).__name__}")
            features = self._trial()
            if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
                got = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
                raise TypeError(f"expected a row of features for each of 2 observations, got {got}")
        return features.shape[1]

    @torch.no_grad()
    def _trial(self) -> Tensor:
        features: Tensor = self.eval()(torch.zeros(2, self._edges[-1]))
        return features


def _is_encoded(space: Space) -> bool:
    return bool(space.image_shape) or space.type == "discrete"


def _with_runs_joined(spaces: tuple[Space, ...]) -> tuple[Space, ...]:
    """Neighbours that pass through as they are need only one slice."""
    cuts: list[Space] = []
    for encoded, group in groupby(spaces, _is_encoded):
        run = list(group)
        cuts += run if encoded else [Space("box", "float32", (sum(space.size for space in run),))]
    return tuple(cuts)


def _shaped(values: Tensor, space: Space) -> Tensor:
    """An image's channels come first. If they were last they stay so in memory, which convolutions run faster on."""
    if space.image_shape and space.channel_axis == 2:
        return values.reshape(-1, *space.shape).permute(0, 3, 1, 2)
    shaped = values.reshape(-1, *(space.image_shape or space.shape))
    return shaped.long() if space.type == "discrete" else shaped


class _Row(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return values.unsqueeze(1).flatten(1)


def _default_part(space: Space) -> nn.Module:
    if space.type == "discrete":
        return nn.Embedding(space.n, min(space.n, _EMBEDDING_WIDTH))
    return _convolutions(*space.image_shape) if space.image_shape else _Row()


def _convolutions(channels: int, height: int, width: int) -> nn.Module:
    """A large image is first cut into patches. Then each layer halves it, until it is at most 6 across."""
    layers: list[nn.Module] = []
    while not layers or max(height, width) > 6:
        filters = min(16 << len(layers) // 2, 64)
        kernel, stride, padding = (4, 4, 0) if not layers and min(height, width) >= 48 else (3, 2, 1)
        layers += [nn.Conv2d(channels, filters, kernel, stride, padding), nn.ReLU(inplace=True)]
        channels, height, width = filters, *((side + 2 * padding - kernel) // stride + 1 for side in (height, width))
    ending = nn.Flatten(), nn.Linear(channels * height * width, _IMAGE_WIDTH), nn.LayerNorm(_IMAGE_WIDTH)
    return nn.Sequential(*layers, *ending)
