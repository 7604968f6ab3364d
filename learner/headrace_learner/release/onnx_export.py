"""Turns a torch policy into a self-contained ONNX model. The graph is exported once, then refilled."""

import copy
import hashlib
import inspect
import logging
import warnings
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from headrace_agents.policy import open_session
from headrace_infra.folders import cache_dir, private_dir, write_private
from headrace_schemas.errors import HeadraceError
from headrace_schemas.spaces import Spaces
from headrace_schemas.stored import StoredFormat

_FORMAT = StoredFormat("onnx-graph", 1, bytes)


class OnnxExporter:
    def __init__(self, policy: nn.Module, spaces: Spaces) -> None:
        self._weights = policy.state_dict()
        self._model = onnx.ModelProto.FromString(_cached_graph(policy, spaces))
        self._check(policy, spaces)

    def export(self) -> bytes:
        """The model with the policy's weights as they are now. Equal weights give equal bytes."""
        for initializer in self._model.graph.initializer:
            if initializer.name in self._weights:
                initializer.raw_data = self._weights[initializer.name].cpu().numpy().tobytes()
        data: bytes = self._model.SerializeToString(deterministic=True)
        # Protobuf frees replaced fields only with their message.
        self._model = onnx.ModelProto.FromString(data)
        return data

    def _check(self, policy: nn.Module, spaces: Spaces) -> None:
        """An export can succeed and still have fixed the batch size, or folded a weight into a constant."""
        session = open_session(self.export())
        device = next(policy.parameters()).device
        for batch in (1, 64):
            inputs = np.random.default_rng(0).standard_normal((batch, *spaces.observation_shape), np.float32)
            actions = session.run(["action"], {"observation": inputs})[0]
        with torch.no_grad():
            expected = policy(torch.from_numpy(inputs).to(device)).cpu().numpy()
        names = {initializer.name for initializer in self._model.graph.initializer}
        # Rounding may break a near tie the other way.
        if not names >= dict(policy.named_parameters()).keys() or (actions == expected).mean() < 0.5:
            raise HeadraceError("the policy's ONNX export does not choose the actions that torch does")


def _cached_graph(policy: nn.Module, spaces: Spaces) -> bytes:
    """Exporting takes several seconds, most of them in imports, which no restart should have to wait for."""
    modules = {type(module).__module__: inspect.getmodule(module) for module in policy.modules()}
    sources = [inspect.getsource(m) for name, m in sorted(modules.items()) if m and not name.startswith("torch.")]
    identity = [
        repr(policy),
        repr(spaces),
        torch.__version__,
        version("onnxscript"),
        inspect.getsource(_graph),
    ]
    path = cache_dir() / "graphs" / hashlib.sha256(repr([identity, sources]).encode()).hexdigest()
    with suppress(OSError, HeadraceError):
        return _FORMAT.decode(path.read_bytes(), path)
    graph = _graph(policy, spaces)
    with suppress(OSError):
        private_dir(path.parent)
        write_private(path, _FORMAT.encode(graph))
    return graph


def _graph(policy: nn.Module, spaces: Spaces) -> bytes:
    """The policy's graph, without weights."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            copy.deepcopy(policy).cpu().eval(),
            (torch.zeros(2, *spaces.observation_shape),),
            input_names=["observation"],
            output_names=["action"],
            dynamic_shapes=({0: "batch"},),
            # The optimiser would fold and rename the weights that each version replaces.
            optimize=False,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    graph, weights = model.graph, policy.state_dict()
    # The exporter's notes hold stack traces, with paths of this machine.
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for part in parts:
        part.ClearField("metadata_props")
    for initializer in graph.initializer:
        if initializer.name in weights:
            initializer.ClearField("raw_data")
    data: bytes = model.SerializeToString(deterministic=True)
    return data
