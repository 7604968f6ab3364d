"""What an algorithm learns from."""

from typing import NamedTuple

from torch import Tensor


class Batches(NamedTuple):
    """A round's batches. Every tensor's shape starts with (updates, batch size)."""

    observation: Tensor
    action: Tensor
    reward: Tensor
    """Discounted over up to n steps."""
    discount: Tensor
    """Of the value of `next_observation`: γ to the number of rewards summed, or 0 if terminated."""
    next_observation: Tensor
    weight: Tensor
