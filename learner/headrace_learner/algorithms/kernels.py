"""The ways to run one fixed-shape update: as it is, compiled for the CPU, or captured in a CUDA graph."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

Update = Callable[..., Tensor]

EAGER, COMPILED, CUDA_GRAPH = "eager", "compiled", "cuda_graph"
_WARM_UP_CALLS = 3


class Library(NamedTuple):
    """An update as machine code. It takes the update's inputs, and then the tensors of the kit named in `state`."""

    run: Callable[[list[Tensor]], list[Tensor]]
    shape: tuple[int, ...]
    """Of the first input. The others follow from it."""
    state: list[str]


class FastPath:
    """Runs `update`, or a library in its place."""

    def __init__(self, update: Update) -> None:
        self.update = update
        self.use(None, {})

    def use(self, library: Library | None, state: dict[str, Tensor]) -> None:
        self._library, self._state = library, [state[name] for name in library.state] if library else []

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not (library := self._library) or inputs[0].shape != library.shape:
            return self.update(*inputs)
        return library.run([*map(Tensor.contiguous, inputs), *self._state])[0]


class CudaGraphed:
    """Captures `update` at the first call, then replays it. `state` is every tensor that it changes."""

    def __init__(self, update: Update, state: Iterable[Tensor]) -> None:
        self._update = update
        self._state = state
        self._inputs: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> Tensor:
        with torch.cuda.device(inputs[0].device):
            if not self._inputs:
                self._capture(inputs)
            for fixed, given in zip(self._inputs, inputs, strict=True):
                fixed.copy_(given)
            self._graph.replay()
            return self._output.clone()

    def _capture(self, inputs: tuple[Tensor, ...]) -> None:
        self._inputs = [tensor.clone() for tensor in inputs]
        state = list(self._state)
        saved = [tensor.clone() for tensor in state]
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_CALLS):
                self._update(*self._inputs)
        torch.cuda.current_stream().wait_stream(stream)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream):
            self._output = self._update(*self._inputs)
        # The warm-up calls were real updates, which the journal knows nothing of.
        for tensor, value in zip(state, saved, strict=True):
            tensor.copy_(value)
