"""AdamW and target networks, each on one flat buffer.

`torch.optim` takes over a second to import, works tensor by tensor, and needs another mode inside a
CUDA graph. On small networks that overhead is most of an update.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from headrace_schemas.errors import HeadraceError

# From one rank's gradient to that of all.
Average = Callable[[Tensor], Tensor]

_ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


class _Flat:
    """Makes a module's trainable parameters views of one buffer."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if (dtypes := {parameter.dtype for parameter in self._parameters}) != {torch.float32}:
            raise HeadraceError(f"a network needs trainable parameters, all float32; got {dtypes or 'none'}")
        self.weights = torch.cat([parameter.detach().flatten() for parameter in self._parameters])
        nn.utils.vector_to_parameters(self.weights, self._parameters)
        frozen = {name: value.detach() for name, value in module.named_parameters() if not value.requires_grad}
        self.fixed = frozen | dict(module.named_buffers())
        """What gradients do not change, such as a batch norm's statistics."""

    def state(self) -> dict[str, Tensor]:
        return {"weights": self.weights} | {f"fixed.{name}": tensor for name, tensor in self.fixed.items()}


class Optimiser(_Flat):
    def __init__(
        self, module: nn.Module, learning_rate: float, weight_decay: float = 0.0, average: Average | None = None
    ) -> None:
        super().__init__(module)
        self._average = average
        self._settings: dict[str, Any] = _ADAM | {"lr": learning_rate, "weight_decay": weight_decay}
        self._mean, self._square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self._steps = self.weights.new_zeros(())

    def state(self) -> dict[str, Tensor]:
        return super().state() | {"adam_mean": self._mean, "adam_square": self._square, "adam_steps": self._steps}

    def step(self, outputs: Tensor | Sequence[Tensor], gradients: Tensor | Sequence[Tensor] | None = None) -> None:
        """Lower a loss. Or give outputs and the loss's gradients for them, which saves the loss's own graph."""
        parts = torch.autograd.grad(outputs, self._parameters, gradients, materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in parts])
        if self._average:
            gradient = self._average(gradient)
        self._steps.add_(1)
        torch._fused_adamw_(
            [self.weights], [gradient], [self._mean], [self._square], [], [self._steps], **self._settings
        )


class Target(_Flat):
    """A copy of an optimiser's module that trails it. It is always in eval mode."""

    def __init__(self, online: Optimiser, rate: float) -> None:
        super().__init__(copy.deepcopy(online.module).eval())
        self.module.requires_grad_(False)
        self._online, self._rate = online, rate

    def follow(self, updates: int) -> None:
        self.weights.lerp_(self._online.weights, 1 - (1 - self._rate) ** updates)
        for name, tensor in self.fixed.items():
            tensor.copy_(self._online.fixed[name])
