"""Steps as tensors on the training device, and n-step batches gathered from them."""

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from headrace_learner.algorithms.batches import Batches
from headrace_schemas.spaces import Spaces
from headrace_schemas.steps import Steps, observations


class StepTable:
    """Each slot holds one step and points to its successor, or to itself if it has none.

    Returns are summed when they are drawn. So they cross messages, and one whose episode has no next
    step yet, or never will, bootstraps as if the episode were truncated there.
    """

    def __init__(self, spaces: Spaces, slots: int, device: torch.device) -> None:
        self._device = device
        self._observation = torch.empty(slots, *spaces.observation_shape, device=device)
        self._next_observation = torch.empty_like(self._observation)
        self._action = torch.empty(slots, dtype=torch.int32, device=device)
        self._reward = torch.empty(slots, device=device)
        self._terminated = torch.empty(slots, dtype=torch.bool, device=device)
        self._successor = torch.empty(slots, dtype=torch.int32, device=device)

    @staticmethod
    def slot_bytes(spaces: Spaces) -> int:
        return 2 * 4 * spaces.observation_size + 4 + 4 + 1 + 4

    def tensor(self, values: np.ndarray, dtype: DTypeLike) -> Tensor:
        return torch.from_numpy(np.array(values, dtype)).to(self._device)

    def write(self, slot: int, steps: Steps) -> None:
        span = slice(slot, slot + len(steps))
        self._observation[span] = torch.from_numpy(observations(steps, "observation"))
        self._next_observation[span] = torch.from_numpy(observations(steps, "next_observation"))
        self._action[span] = self.tensor(steps["applied"], np.int32)
        self._reward[span] = self.tensor(steps["reward"], np.float32)
        self._terminated[span] = self.tensor(steps["terminated"], np.bool_)
        torch.arange(span.start, span.stop, out=self._successor[span])

    def link(self, slots: np.ndarray, successors: np.ndarray) -> None:
        self._successor.scatter_(0, self.tensor(slots, np.int64), self.tensor(successors, np.int32))

    def gather(self, slots: Tensor, weights: Tensor, n_step: int, gamma: float) -> Batches:
        first = last = slots.flatten()
        reward = self._reward.index_select(0, first)
        discount = torch.full_like(reward, gamma)
        for _ in range(n_step - 1):
            following = self._successor.index_select(0, last)
            moved = following != last
            reward.addcmul_(self._reward.index_select(0, following), discount * moved)
            discount = torch.where(moved, discount * gamma, discount)
            last = following
        discount.masked_fill_(self._terminated.index_select(0, last), 0.0)
        return Batches(
            observation=torch.unflatten(self._observation.index_select(0, first), 0, slots.shape),
            action=self._action.take(slots).long(),
            reward=reward.view_as(slots),
            discount=discount.view_as(slots),
            next_observation=torch.unflatten(self._next_observation.index_select(0, last), 0, slots.shape),
            weight=weights,
        )
