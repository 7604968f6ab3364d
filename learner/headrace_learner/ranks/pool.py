"""What ranks combine within a round. Each counts by the steps that it holds, so skew biases nothing."""

import numpy as np
import torch
from torch import Tensor

from headrace_learner.algorithms.batches import RawBatches
from headrace_learner.ranks.group import Group


class Pool:
    def __init__(self, group: Group, device: torch.device) -> None:
        self._group, self._device = group, device
        self._shares = np.zeros(group.seat.ranks)

    def weigh(self, held: list[int]) -> None:
        self._shares = np.array(held) / max(sum(held), 1)

    def average(self, tensor: Tensor) -> Tensor:
        return self._mean(self._gather(tensor))

    def _gather(self, tensor: Tensor) -> Tensor:
        self._group.roll_call()
        return self._group.gather(tensor)

    def _mean(self, rows: Tensor) -> Tensor:
        """A rank with no steps is left out, since its numbers need not even be finite."""
        parts: list[Tensor] = [row * share for row, share in zip(rows, self._shares.tolist(), strict=True) if share]
        return sum(parts[1:], parts[0])

    def sample(self, own: RawBatches) -> RawBatches:
        """One uniform sample of all steps, the same in every rank, with what the normalisation is fitted on."""
        places = np.arange(count := own.reward.shape[1])
        owners = np.searchsorted(self._shares.cumsum(), (places + 0.5) / count)
        rows = torch.from_numpy(owners * count + places).to(self._device)

        def pooled(values: Tensor) -> Tensor:
            bits = self._gather(values.reshape(count, -1).contiguous().view(torch.uint8)).flatten(0, 1)
            return bits.index_select(0, rows).view(values.dtype).view(values.shape)

        reward, discount, weight, *observation = map(pooled, [own.reward, own.discount, own.weight, *own.observation])
        return own._replace(observation=observation, reward=reward, discount=discount, weight=weight)

    def settle(self, sums: Tensor, state: list[Tensor]) -> Tensor:
        """Takes the loss and the sum of each tensor of `state`, and gives those of all ranks.

        What no gradient moves can differ, such as a batch norm's statistics. All then take the fullest rank's.
        """
        rows, fullest = self._gather(sums), int(self._shares.argmax())
        for tensor, differs in zip(state, (rows != rows[fullest]).any(0)[1:].tolist(), strict=True):
            if differs:
                tensor.copy_(self._gather(tensor)[fullest])
        return self._mean(rows)
