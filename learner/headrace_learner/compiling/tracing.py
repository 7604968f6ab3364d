"""From an update as it is written to machine code: forward, backward and optimiser in one call."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from headrace_learner.algorithms.kernels import Update

aten = torch.ops.aten

# A product with fewer columns cannot fill a vector register with them.
_LEAST_SIDE = 16
_PANEL = 32
_OPTIONS = {
    "compile_threads": 1,
    # The only way to give g++ a flag. Without it, a product's sums are kept in memory, at a third of the speed.
    "cpp.march": "native -fno-tree-loop-distribute-patterns",
    # With one backend there is nothing to time, so the code does not depend on the machine's load.
    "max_autotune": True,
    "max_autotune_gemm_backends": "CPP",
    # Each of these costs more than the compilation that it is to help.
    "cpp.vec_isa_ok": True,
    "aot_inductor.precompile_headers": False,
}


def trace(update: Update, inputs: Sequence[Tensor], state: dict[str, Tensor]) -> tuple[fx.GraphModule, list[str]]:
    """Runs `update` once. The graph takes `inputs`, and then the tensors of `state` whose names come with it."""
    traced = make_fx(lambda *given: update(*given), decomposition_table=_DECOMPOSITIONS)(*inputs)
    return traced, _lift(traced, state)


def compile_update(update: Update, inputs: Sequence[Tensor], state: dict[str, Tensor], library: Path) -> list[str]:
    traced, names = trace(update, inputs, state)
    given = tuple(tensor.detach().clone() for tensor in (*inputs, *(state[name] for name in names)))
    with torch.no_grad():
        program = torch.export.export(traced, given, strict=False)
        options = _OPTIONS | {"cpp.threads": torch.get_num_threads(), "aot_inductor.output_path": str(library)}
        torch._inductor.aot_compile(program.module(check_guards=False), given, options=options)
    return names


def _lift(traced: fx.GraphModule, state: dict[str, Tensor]) -> list[str]:
    """Tracing took the state for constants. This makes it inputs, and parameters views of their flat buffer."""
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in state.items()}
    graph, inputs = traced.graph, dict[str, fx.Node]()
    last = graph.find_nodes(op="placeholder")[-1]
    for node in graph.find_nodes(op="get_attr"):
        constant = getattr(traced, node.target)
        if (name := owners.get(constant.untyped_storage().data_ptr())) is None:
            continue
        if name not in inputs:
            with graph.inserting_after(last):
                last = inputs[name] = graph.placeholder(f"state_{len(inputs)}")
        value, start = inputs[name], constant.storage_offset()
        if constant.shape != state[name].shape:
            with graph.inserting_before(node):
                part = graph.call_function(aten.slice.Tensor, (value, 0, start, start + constant.numel()))
                value = graph.call_function(aten.view.default, (part, list(constant.shape)))
        node.replace_all_uses_with(value)
        graph.erase_node(node)
    graph.set_codegen(fx.graph.CodeGen())
    traced.recompile()
    return list(inputs)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Inductor's own kernel for batched products beats a call to MKL, on some processors twice over."""
    if left.ndim == 2:
        return _product(left.unsqueeze(0), right.unsqueeze(0)).squeeze(0)
    (count, rows, _), columns = left.shape, right.shape[2]
    if columns < _LEAST_SIDE:
        if rows >= _LEAST_SIDE and left.mT.is_contiguous():
            return _product(right.mT, left.mT).mT.contiguous()
        return (left.unsqueeze(3) * right.unsqueeze(1)).sum(2)
    if _in_panels(columns):
        # Long rows of a power of two fall on the same few lines of the cache, so they are cut into panels.
        panels = torch.unflatten(right, 2, (-1, _panel())).transpose(1, 2).contiguous()
        products = [torch.bmm(left[n].contiguous().expand(len(panels[n]), -1, -1), panels[n]) for n in range(count)]
        return torch.stack(products).transpose(1, 2).reshape(count, rows, columns)
    return torch.bmm(left.contiguous(), right.contiguous())


def _adamw(
    *tensors: list[Tensor], lr: float, beta1: float, beta2: float, weight_decay: float, eps: float, **_: Any
) -> None:
    """Torch's fused step, which has no form that a compiler can see into."""
    [weights], [gradient], [mean], [square], _, [steps] = tensors  # type: ignore[assignment]
    mean.lerp_(gradient, 1 - beta1)
    square.lerp_(gradient * gradient, 1 - beta2)
    # A reduction's result is stored. Otherwise the powers would be worked out again for every weight.
    rate, gain = (x.expand(_LEAST_SIDE).amax() for x in (lr / (1 - beta1**steps), (1 - beta2**steps).rsqrt()))
    weights.copy_(weights * (1 - lr * weight_decay) - rate * mean / (square.sqrt() * gain + eps))


def _batched(left: Tensor, right: Tensor) -> Any:
    """What `_product` itself asks for is left as it is."""
    by_rows = left[0].is_contiguous() and right.is_contiguous()
    ready = by_rows and right.shape[2] >= _LEAST_SIDE and not _in_panels(right.shape[2])
    return NotImplemented if ready else _product(left, right)


def _panel() -> int:
    """Inductor takes a slower kernel for a panel that it cannot share among all threads."""
    return _PANEL * torch.get_num_threads()


def _in_panels(columns: int) -> bool:
    return columns >= 4 * _panel() and not columns % _panel()


_DECOMPOSITIONS: dict[Any, Any] = {
    aten.mm.default: _product,
    aten.bmm.default: _batched,
    aten.addmm.default: lambda bias, left, right: _product(left, right) + bias,
    aten.baddbmm.default: lambda bias, left, right: _product(left, right) + bias,
    aten._fused_adamw_.default: _adamw,
}
