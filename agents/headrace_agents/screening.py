"""Checks that an ONNX model can do nothing but compute, before onnxruntime sees it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from headrace_schemas.errors import MalformedError

if TYPE_CHECKING:
    from onnx import ModelProto

# Every field of ONNX's messages through which a node or a tensor can be reached.
_CHILDREN = {
    "ModelProto": ("graph", "functions", "training_info"),
    "TrainingInfoProto": ("initialization", "algorithm"),
    "FunctionProto": ("node", "attribute_proto"),
    "GraphProto": ("node", "initializer", "sparse_initializer"),
    "NodeProto": ("attribute",),
    "AttributeProto": ("t", "g", "sparse_tensor", "tensors", "graphs", "sparse_tensors"),
    "SparseTensorProto": ("values", "indices"),
}


def screen(model: bytes) -> "ModelProto":
    import onnx  # Slow to import, so it loads on the follower's thread while Kafka connects.

    parsed: ModelProto = onnx.ModelProto.FromString(model)
    for part in _walk(parsed):
        if isinstance(part, onnx.TensorProto) and (part.external_data or part.data_location):
            raise MalformedError(f"tensor {part.name!r} reads an outside file")
        # The standard operators do no I/O, and of them only Loop can run for ever.
        if isinstance(part, onnx.NodeProto) and (part.domain not in ("", "ai.onnx") or part.op_type == "Loop"):
            raise MalformedError(f"operator {part.domain or 'ai.onnx'}.{part.op_type} is not allowed")
    return parsed


def _walk(message: Any) -> Iterator[Any]:
    yield message
    if children := _CHILDREN.get(message.DESCRIPTOR.name):
        for field, value in message.ListFields():
            if field.name in children:
                for child in [value] if hasattr(value, "DESCRIPTOR") else value:
                    yield from _walk(child)
