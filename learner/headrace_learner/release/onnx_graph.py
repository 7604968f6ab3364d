"""A policy's ONNX graph without its weights, and a cache of such graphs."""

import copy
import hashlib
import inspect
import logging
import sys
import warnings
from collections.abc import Container
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from headrace_infra.folders import cache_dir, private_dir, write_private
from headrace_learner.algorithms.assembly import Assembly
from headrace_schemas.errors import HeadraceError
from headrace_schemas.spaces import Spaces
from headrace_schemas.stored import StoredFormat

_FORMAT = StoredFormat("onnx-graph", 1, bytes)


def example_inputs(spaces: Spaces, count: int) -> dict[str, NDArray[Any]]:
    """Valid inputs by name, in the order that the torch policy takes them. One mask serves the whole batch."""
    random, inputs = np.random.default_rng(0), {}
    for name, space in zip(spaces.input_names, spaces.observation, strict=True):
        shape, real = (count, *space.shape), space.dtype.startswith("float")
        values = random.standard_normal(shape) if real else random.integers(space.n or 2, size=shape)
        inputs[name] = values.astype(space.dtype)
    return inputs | ({"mask": np.ones((1, spaces.action.n), np.bool_)} if spaces.discrete else {})


def cached_graph(assembly: Assembly) -> bytes:
    """Exporting takes several seconds, most of them in imports, which no restart should have to wait for."""
    policy, spaces, settings = assembly.policy, assembly.spaces, assembly.settings
    if settings.uses_plugins:  # Nothing short of running it shows what a plug-in's graph depends on.
        return _graph(policy, spaces)
    names = {type(module).__module__ for module in policy.modules()} | {__name__, Spaces.__module__}
    sources = [inspect.getsource(sys.modules[name]) for name in sorted(names) if not name.startswith("torch.")]
    identity = [repr(policy), repr(spaces), settings.closeness, torch.__version__, version("onnxscript"), sources]
    path = cache_dir() / "graphs" / hashlib.sha256(repr(identity).encode()).hexdigest()
    with suppress(OSError, HeadraceError):
        return _FORMAT.decode(path.read_bytes(), path)
    graph = _graph(policy, spaces)
    with suppress(OSError):
        private_dir(path.parent)
        write_private(path, _FORMAT.encode(graph))
    return graph


def _graph(policy: nn.Module, spaces: Spaces) -> bytes:
    inputs, weights = example_inputs(spaces, 3), policy.state_dict()
    program = _trace(policy, tuple(map(torch.from_numpy, inputs.values())), len(spaces.observation))
    _fold_literals(program.model, weights)
    _name_ends(program.model.graph, list(inputs))
    model = program.model_proto
    graph = model.graph
    # The exporter's notes hold stack traces, with paths of this machine.
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for part in [*parts, *(node for function in model.functions for node in function.node)]:
        part.ClearField("metadata_props")
    # There may also be a mask for each observation, which the shapes that were traced would deny.
    graph.ClearField("value_info")
    for entry in [*graph.input, *graph.output]:
        entry.type.tensor_type.shape.dim[0].dim_param = "masks" if entry.name == "mask" else "batch"
    for initializer in graph.initializer:
        if initializer.name in weights:
            initializer.ClearField("raw_data")
    data: bytes = model.SerializeToString(deterministic=True)
    return data


def _trace(policy: nn.Module, inputs: tuple[torch.Tensor, ...], parts: int) -> Any:
    """Only the observation's `parts` have the batch size, so the graph never reads it off the mask."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    batch = torch.export.Dim("batch")
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            return torch.onnx.export(
                copy.deepcopy(policy).cpu().eval(),
                inputs,
                dynamic_shapes=(tuple({0: batch} if place < parts else None for place in range(len(inputs))),),
                # The optimiser would fold and rename the weights that each version replaces.
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise HeadraceError(f"the policy cannot be exported to ONNX: {cause[:500]}") from error


def _fold_literals(model: Any, weights: Container[str]) -> None:
    """Onnxruntime would cast a clamp's limits again for every action, and reshape a slice's for every version."""
    from onnxscript import optimizer

    def of_a_literal(node: Any) -> bool:
        return node.op_type in ("Cast", "CastLike", "Reshape") and node.inputs[0].name not in weights

    optimizer.fold_constants(model, should_fold=of_a_literal)
    optimizer.remove_unused_nodes(model)


def _name_ends(graph: Any, inputs: list[str]) -> None:
    """A Dict's key may be a name that the exporter gave to a value of its own, such as `view` or `linear`."""
    if taken := graph.initializers.keys() & inputs:
        raise HeadraceError(
            f"observation[{min(taken)!r}]: the exported model needs this name for itself; rename the key"
        )
    for node in graph.all_nodes():
        for value in node.outputs:
            while value.name in (*inputs, "action"):
                value.name += "/inner"
    for value, name in zip([*graph.inputs, *graph.outputs], [*inputs, "action"], strict=True):
        value.name = name
