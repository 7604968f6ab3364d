"""What an algorithm learns from."""

from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

ObservationT = TypeVar("ObservationT")


class BatchesOf(NamedTuple, Generic[ObservationT]):
    """Some batches. Every tensor's shape starts with (updates, batch size)."""

    observation: ObservationT
    action: Tensor
    """The one applied: an int64, or for a Box a flat vector from −1 to 1."""
    reward: Tensor
    """Discounted over up to n steps."""
    discount: Tensor
    """Of the value of `next_observation`: γ to the number of rewards summed, or 0 if terminated."""
    next_observation: ObservationT
    weight: Tensor
    mask: Tensor
    """Which discrete actions were allowed."""
    next_mask: Tensor


# As the working set holds them: each part of an observation in its own dtype, and rewards in their own units.
RawBatches = BatchesOf[list[Tensor]]
# As an algorithm gets them: an observation is one normalised vector, and rewards are normalised too.
Batches = BatchesOf[Tensor]
