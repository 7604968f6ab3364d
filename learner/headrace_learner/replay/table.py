"""Steps as tensors on the training device, and n-step batches gathered from them."""

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from headrace_learner.algorithms.batches import BatchesOf, RawBatches
from headrace_learner.shaping import Shaper
from headrace_schemas.actions import to_unit
from headrace_schemas.spaces import Spaces
from headrace_schemas.steps import MASKS, OBSERVATIONS, Steps, column, mask_bytes, observation_dtype, observations

# Torch can move values of these sizes, but not every unsigned type, so a part is kept as its bits.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_EXPLORED_BELOW = 0.5


class StepTable:
    """Each slot holds one step and points to its successor, or to itself if it has none.

    Returns are summed when they are drawn. So they cross messages, and one whose episode has no next
    step yet, or never will, bootstraps as if the episode were truncated there. A return also stops
    before a discrete action that was unlikely to be chosen: what came of a random one is not the policy's doing.
    """

    def __init__(self, spaces: Spaces, slots: int, device: torch.device, shaper: Shaper | None) -> None:
        self._spaces, self._device, self._shaper = spaces, device, shaper
        self._dtypes: list[torch.dtype] = [getattr(torch, space.dtype) for space in spaces.observation]

        def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty(slots, *shape, dtype=dtype, device=device)

        layouts = list(zip(spaces.observation, self._dtypes, strict=True))
        self._observations = {
            field: [empty(*space.shape, dtype=_BITS[dtype.itemsize]) for space, dtype in layouts]
            for field in OBSERVATIONS
        }
        self._masks = {field: empty(mask_bytes(spaces), dtype=torch.uint8) for field in MASKS}
        self._masked = False
        self._explored = empty(dtype=torch.bool)
        self._action = empty(dtype=torch.int32) if spaces.discrete else empty(spaces.action.size)
        # Returns stay in float64 until they are centred, or a small difference on a large offset would be lost.
        self._reward = empty(dtype=torch.float64)
        self._terminated, self._successor = empty(dtype=torch.bool), empty(dtype=torch.int32)

    @staticmethod
    def slot_bytes(spaces: Spaces) -> int:
        return 2 * (observation_dtype(spaces).itemsize + mask_bytes(spaces)) + 4 * spaces.action.size + 8 + 1 + 1 + 4

    def tensor(self, values: np.ndarray, dtype: DTypeLike) -> Tensor:
        return torch.from_numpy(np.array(values, dtype)).to(self._device)

    def write(self, slot: int, steps: Steps, newest: bool = True) -> None:
        span, spaces = slice(slot, slot + len(steps)), self._spaces
        for field, tensors in self._observations.items():
            for tensor, values in zip(tensors, observations(steps, field), strict=True):
                tensor[span] = torch.from_numpy(values).view(tensor.dtype)
        if spaces.discrete:
            self._action[span] = self.tensor(steps["applied"], np.int32)
            for field, tensor in self._masks.items():
                tensor[span] = torch.from_numpy(masks := column(steps, field))
                self._masked = self._masked or bool(masks.any())
        else:
            self._action[span] = torch.from_numpy(to_unit(column(steps, "applied"), spaces.action))
        rewards = self._shaper.rewards(steps, newest) if self._shaper else steps["reward"]
        self._reward[span] = self.tensor(rewards, np.float64)
        self._explored[span] = self.tensor(steps["probability"] < (_EXPLORED_BELOW if spaces.discrete else 0), np.bool_)
        self._terminated[span] = self.tensor(steps["terminated"], np.bool_)
        torch.arange(span.start, span.stop, out=self._successor[span])

    def link(self, slots: np.ndarray, successors: np.ndarray) -> None:
        self._successor.scatter_(0, self.tensor(slots, np.int64), self.tensor(successors, np.int32))

    def gather(self, slots: Tensor, weights: Tensor, n_step: int, gamma: float) -> RawBatches:
        first = last = slots.flatten()
        reward = self._reward.index_select(0, first)
        discount = torch.full_like(reward, gamma)
        for _ in range(n_step - 1):
            following = self._successor.index_select(0, last)
            following = torch.where(self._explored.index_select(0, following), last, following)
            moved = following != last
            reward.addcmul_(self._reward.index_select(0, following), discount * moved)
            discount = torch.where(moved, discount * gamma, discount)
            last = following
        discount.masked_fill_(self._terminated.index_select(0, last), 0.0)
        if self._shaper:
            weights = weights.masked_fill(reward.isnan().view_as(slots), 0.0)
            reward.nan_to_num_(0.0)
        action, shape = self._action.index_select(0, first), slots.shape
        mask, next_mask = self._gather_masks(first, last)
        return BatchesOf(
            observation=self._gather_observations("observation", first, shape),
            action=torch.unflatten(action.long() if self._spaces.discrete else action, 0, shape),
            reward=reward.view(shape),
            discount=discount.view(shape),
            next_observation=self._gather_observations("next_observation", last, shape),
            weight=weights,
            mask=torch.unflatten(mask, 0, shape),
            next_mask=torch.unflatten(next_mask, 0, shape),
        )

    def _gather_observations(self, field: str, slots: Tensor, shape: torch.Size) -> list[Tensor]:
        parts = zip(self._observations[field], self._dtypes, strict=True)
        return [torch.unflatten(bits.index_select(0, slots).view(dtype), 0, shape) for bits, dtype in parts]

    def _gather_masks(self, first: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        """The next mask is the following step's, or else the step's `next_mask`.

        If no step follows and none was given, the step's own mask is the best guess at it.
        """
        choices = self._spaces.action.n
        if not self._masked:
            every = torch.ones((), dtype=torch.bool, device=self._device).expand(len(first), choices)
            return every, every
        masks, following = self._masks["mask"], self._successor.index_select(0, last)
        later, given = masks.index_select(0, following), self._masks["next_mask"].index_select(0, last)
        use_given = given.any(1).bool() & ((following == last) | (later == 0).all(1))
        packed = torch.stack([masks.index_select(0, first), torch.where(use_given.unsqueeze(1), given, later)])
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=self._device)
        allowed = (packed.unsqueeze(3) & bits).flatten(2)[..., :choices].bool() | (packed == 0).all(2, keepdim=True)
        return allowed[0], allowed[1]
