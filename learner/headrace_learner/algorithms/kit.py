"""What an algorithm is built from. Whatever comes from the kit is checkpointed, and runs on the fast path."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor, nn

from headrace_learner.algorithms.batches import Batches
from headrace_learner.algorithms.encoders import Encoder
from headrace_learner.algorithms.kernels import CUDA_GRAPH, CudaGraphed, FastPath, Update
from headrace_learner.algorithms.networks import hidden_layers
from headrace_learner.algorithms.optimiser import Average, Optimiser, Target
from headrace_learner.settings import AlgorithmSettings
from headrace_schemas.spaces import Spaces

# The state under this name exists only while `algorithm.closeness` is above 0.
BEHAVIOUR = "behaviour"

_CACHED_VALUES = 2**17


class Algorithm(Protocol):
    """Made by calling its class with a `Kit`."""

    @property
    def policy(self) -> nn.Module:
        """For discrete actions, takes observations and masks, and scores each action; the best allowed one is taken.

        For a Box, takes observations, and gives flat actions from −1 to 1.
        """

    def learn(self, batches: Batches) -> Tensor:
        """Run one update on each batch, and return every step's error, which sets its priority."""


class Kit:
    def __init__(
        self,
        spaces: Spaces,
        settings: AlgorithmSettings,
        device: torch.device,
        kernel: str,
        average: Average | None = None,
    ) -> None:
        self._average = average
        self.spaces, self.settings, self.device, self._kernel = spaces, settings, device, kernel
        self.state: dict[str, Tensor] = {}
        """The live tensors that training changes. Copy into them to restore."""
        self.paths: list[FastPath] = []
        self._trained: list[nn.Module] = []

    def encoder(self) -> Encoder:
        """A new network from observations to `width` features: the user's own, if the settings name one."""
        return Encoder(self.spaces, self.settings.network)

    def network(self, outputs: int) -> nn.Sequential:
        """A new encoder, the hidden layers, and a linear layer with this many outputs."""
        encoder = self.encoder()
        return nn.Sequential(encoder, *hidden_layers(encoder.width, outputs, self.settings))

    def optimiser(self, name: str, module: nn.Module, learning_rate: float | None = None) -> Optimiser:
        """Moves `module` to the device. No parameter may belong to two optimisers."""
        rate = self.settings.learning_rate if learning_rate is None else learning_rate
        optimiser = Optimiser(module.to(self.device).eval(), rate, self.settings.weight_decay, self._average)
        self._trained.append(module)
        self._keep_all(name, optimiser.state())
        return optimiser

    def target(self, name: str, online: Optimiser, rate: float | None = None) -> Target:
        target = Target(online, rate or self.settings.target_rate)
        self._keep_all(name, target.state())
        return target

    def keep(self, name: str, tensor: Tensor) -> Tensor:
        """Gives the tensor on the device. Change it in place, and it is checkpointed."""
        if name in self.state:
            raise ValueError(f"the name {name!r} is taken")
        self.state[name] = tensor.to(self.device)
        return self.state[name]

    def fast(self, update: Update) -> Update:
        """`update` takes and returns tensors of fixed shapes, and reads no value back. A GPU replays it as a graph."""
        return CudaGraphed(update, self.state.values()) if self._kernel == CUDA_GRAPH else self._compilable(update)

    def by_batches(self, work: Update) -> Update:
        """For work on all of a round's batches, each apart from the others. A CPU takes what its cache holds."""
        path, width = self._compilable(work), max(self.settings.hidden, default=1)

        def in_pieces(*inputs: Tensor) -> Tensor:
            each = max(1, _CACHED_VALUES // (inputs[0].shape[1] * width))
            return torch.cat(list(map(path, *(torch.split(tensor, each) for tensor in inputs))))

        return in_pieces if self.device.type == "cpu" else path

    def _compilable(self, work: Update) -> Update:
        """Only the shapes of a full round are compiled."""
        self.paths.append(FastPath(work))
        return self.paths[-1]

    @contextmanager
    def training(self) -> Iterator[None]:
        """Outside this block every network is in eval mode, so dropout and batch norm touch no target or action."""
        modules = self._trained if self.settings.uses_plugins else []
        try:
            for module in modules:
                module.train()
            yield
        finally:
            for module in modules:
                module.eval()

    def _keep_all(self, name: str, tensors: dict[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            self.keep(f"{name}.{key}", tensor)
