"""Turns raw observations into one normalised vector. It is the first part of every exported model."""

from collections import defaultdict
from itertools import accumulate

import torch
from torch import Tensor, nn

from headrace_learner.algorithms.scales import approach, fit_observations
from headrace_schemas.spaces import Space, Spaces

_MOST_SCALES = 1e9
_MOST_PIXEL_SCALES = 10.0
_IMAGE_SAMPLE = 16_384


def _as(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast that changes nothing would still be an operator of the exported model."""
    return values if values.dtype == dtype else values.to(dtype)


def _asinh(values: Tensor) -> Tensor:
    """On a CPU torch's own takes one value at a time, and is ten times as slow. In ONNX one operator is best."""
    if torch.compiler.is_exporting():
        return values.asinh()
    return values.square().add_(1).sqrt_().add_(values.abs()).log_().copysign_(values)


class _AsItIs(nn.Module):
    """Flags, and the number of a discrete value."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.size = space.size

    def forward(self, raw: Tensor) -> Tensor:
        return raw.reshape(-1, self.size).float()


class _Standardised(nn.Module):
    """Each value has a centre and a gain of its own. An image has one for all, or faint noise would be amplified."""

    centre: Tensor
    gain: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        self._space = space
        shape = 1 if space.image_shape else space.size
        # A wide type is centred before it is narrowed, or a small change to a large value would be lost.
        dtype = torch.float64 if space.dtype.endswith(("64", "int32")) else torch.float32
        self.register_buffer("centre", torch.zeros(shape, dtype=dtype))
        self.register_buffer("gain", torch.ones(shape, dtype=dtype))

    def forward(self, raw: Tensor) -> Tensor:
        values = _as(self._flat(raw), self.centre.dtype)
        values = (values - self.centre).mul_(self.gain)
        if self._space.image_shape:
            return values.clamp_(-_MOST_PIXEL_SCALES, _MOST_PIXEL_SCALES)
        # Nearly linear for usual values and logarithmic far out, so a burst keeps its size and a glitch does no harm.
        return _asinh(_as(values.clamp_(-_MOST_SCALES, _MOST_SCALES), torch.float32))

    def refit(self, raw: Tensor, share: float) -> None:
        sample = self._flat(raw)
        if self._space.image_shape:
            sample = sample.flatten()[torch.randint(sample.numel(), (_IMAGE_SAMPLE, 1), device="cpu")]
        approach(self.centre, self.gain, fit_observations(sample.double()), share)

    def _flat(self, raw: Tensor) -> Tensor:
        return raw if len(self._space.shape) == 1 else raw.reshape(-1, self._space.size)


class Inputs(nn.Module):
    """A Dict's keys of one kind are taken together, so that the work for each key is only to place it."""

    order: Tensor | None

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self._sizes, images = [space.size for space in spaces.observation], 0
        kinds: dict[tuple[object, ...], list[int]] = defaultdict(list)
        for place, space in enumerate(spaces.observation):
            images += bool(space.image_shape)
            kinds[images, bool(space.image_shape), space.type, space.dtype].append(place)
        self._groups, self.parts = list(kinds.values()), nn.ModuleList()
        for places in self._groups:
            space = spaces.observation[places[0]]
            if len(places) > 1:
                space = Space(space.type, space.dtype, (sum(self._sizes[place] for place in places),))
            self.parts.append(_Standardised(space) if space.type == "box" and space.dtype != "bool" else _AsItIs(space))
        edges, places = [0, *accumulate(self._sizes)], [place for group in self._groups for place in group]
        columns = torch.cat([torch.arange(edges[place], edges[place + 1]) for place in places])
        self.register_buffer("order", None if places == sorted(places) else columns.argsort())

    def forward(self, raw: list[Tensor]) -> Tensor:
        vectors: list[Tensor] = [part(values) for part, values in zip(self.parts, self._grouped(raw), strict=True)]
        vector = vectors[0] if len(vectors) == 1 else torch.cat(vectors, 1)
        return vector if self.order is None else vector.index_select(1, self.order)

    def refit(self, raw: list[Tensor], share: float) -> None:
        for part, values in zip(self.parts, self._grouped(raw), strict=True):
            if isinstance(part, _Standardised):
                part.refit(values, share)

    def _grouped(self, raw: list[Tensor]) -> list[Tensor]:
        def row(place: int) -> Tensor:
            return raw[place] if raw[place].ndim == 2 else raw[place].reshape(-1, self._sizes[place])

        return [raw[group[0]] if len(group) == 1 else torch.cat(list(map(row, group)), 1) for group in self._groups]
