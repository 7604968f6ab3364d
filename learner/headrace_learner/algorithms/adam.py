"""Adam on one flat buffer.

`torch.optim` takes over a second to import, works tensor by tensor, and needs another mode inside a
CUDA graph. On small networks that overhead is most of an update.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


def flatten_parameters(module: nn.Module) -> Tensor:
    """Make a module's parameters views of one buffer, and return the buffer."""
    flat = nn.utils.parameters_to_vector(module.parameters()).detach()
    nn.utils.vector_to_parameters(flat, module.parameters())
    return flat


class FlatAdam:
    def __init__(self, weights: Tensor, learning_rate: float) -> None:
        self._weights = weights
        self._learning_rate = learning_rate
        self.mean = torch.zeros_like(weights)
        self.square = torch.zeros_like(weights)

    def step_sizes(self, done: int, count: int) -> Tensor:
        """Bias-corrected sizes of the next steps. As an input of `step`, they stay out of a captured graph."""
        steps = range(done + 1, done + count + 1)
        sizes = [self._learning_rate * (1 - _BETA2**step) ** 0.5 / (1 - _BETA1**step) for step in steps]
        return torch.tensor(sizes, device=self._weights.device)

    def step(self, gradients: Sequence[Tensor], size: Tensor) -> None:
        gradient = torch.cat([part.flatten() for part in gradients])
        self.mean.lerp_(gradient, 1 - _BETA1)
        self.square.lerp_(gradient.square_(), 1 - _BETA2)
        self._weights.addcdiv_(self.mean * size, self.square.sqrt().add_(_EPSILON), value=-1)
