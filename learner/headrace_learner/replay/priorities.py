"""A sum tree in tensors, for drawing slots in proportion to their priority on any device."""

import torch
from torch import Tensor

_FANOUT = 16
# One search among this many sums costs less than the three levels above them would.
_TOP = 4096
# Priorities are fixed-point integers. Sums are then exact and independent of order, so an empty
# slot is never drawn and a GPU draws what a CPU does. 2**26 slots at the maximum fit in int64.
ONE = 2**20
_MAXIMUM = 2**36


def to_fixed_point(priorities: Tensor) -> Tensor:
    return (priorities.nan_to_num() * ONE).clamp(1, _MAXIMUM).long()


class PriorityTree:
    def __init__(self, capacity: int, device: torch.device) -> None:
        """Each level is a matrix with a row of children for every node of the level above. The last is flat."""
        self._levels: list[Tensor] = []
        nodes = capacity
        while nodes > _TOP:
            nodes = -(-nodes // _FANOUT)
            self._levels.append(torch.zeros(nodes, _FANOUT, dtype=torch.int64, device=device))
        self._levels.append(torch.zeros(nodes, dtype=torch.int64, device=device))
        self.leaves = self._levels[0].view(-1)

    def set(self, slots: Tensor, priorities: Tensor) -> None:
        """A slot that is named twice gets the larger priority."""
        self.leaves.scatter_reduce_(0, slots, priorities, "amax", include_self=False)
        nodes = slots
        for level, above in zip(self._levels, self._levels[1:], strict=False):
            if len(level) <= len(slots):
                torch.sum(level, 1, out=above.view(-1)[: len(level)])
            else:
                nodes = nodes // _FANOUT
                above.view(-1).scatter_(0, nodes, level.index_select(0, nodes).sum(1))

    def set_run(self, slot: int, priorities: Tensor) -> None:
        """`set` for consecutive slots."""
        start, end = slot, slot + len(priorities)
        self.leaves[start:end] = priorities
        for level, above in zip(self._levels, self._levels[1:], strict=False):
            start, end = start // _FANOUT, -(-end // _FANOUT)
            torch.sum(level[start:end], 1, out=above.view(-1)[start:end])

    def draw(self, fractions: Tensor) -> Tensor:
        """Map float64 numbers in [0, 1) to slots."""
        *levels, top = self._levels
        sums = top.cumsum(0)
        remaining = torch.minimum((fractions * sums[-1]).long(), sums[-1] - 1)
        nodes = torch.searchsorted(sums, remaining, right=True)
        remaining -= (sums - top).index_select(0, nodes)
        for level in reversed(levels):
            sums = level.index_select(0, nodes).cumsum_(1)
            child = torch.searchsorted(sums, remaining.unsqueeze(1), right=True)
            nodes = child.squeeze(1).add(nodes, alpha=_FANOUT)
            if level is not levels[0]:
                remaining += level.view(-1).index_select(0, nodes) - sums.gather(1, child).squeeze(1)
        return nodes
