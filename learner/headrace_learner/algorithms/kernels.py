"""The ways to run one fixed-shape update: as it is, or captured in a CUDA graph."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

Update = Callable[..., Tensor]

EAGER, CUDA_GRAPH = "eager", "cuda_graph"
_WARM_UP_CALLS = 3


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
