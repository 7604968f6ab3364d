"""One policy version, loaded and ready to act."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace_agents.screening import screen
from headrace_infra.policies import Model
from headrace_schemas.actions import bounds_of
from headrace_schemas.errors import MalformedError
from headrace_schemas.steps import action_rule, column, observation_dtype

# onnxruntime reports to its makers by default, and reads this switch only as it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def open_session(onnx: bytes) -> Any:
    import onnxruntime  # A process that only reports rewards never needs it.

    options = onnxruntime.SessionOptions()
    # An agent is a guest in someone's service: no thread pool, and no spinning on its cores.
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    # Left to guess, onnxruntime also takes a format of its own, which `screen` cannot read.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return onnxruntime.InferenceSession(onnx, options, providers=["CPUExecutionProvider"])


@cache
def _mask_input(choices: int) -> bytes:
    """Protobuf merges what is appended, so these bytes make a model's constant `mask` an optional input."""
    import onnx

    entry = onnx.helper.make_tensor_value_info("mask", onnx.TensorProto.BOOL, ["masks", choices])
    data: bytes = onnx.ModelProto(graph=onnx.GraphProto(input=[entry])).SerializeToString()
    return data


# Writing an observation into the first and calling the second leaves the action in the third.
_Bound = tuple[memoryview, Callable[[], None], NDArray[Any]]


class Policy:
    """Safe to call from many threads."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.version = model.manifest.version
        self.spaces = spaces = model.manifest.spaces
        spaces.require_supported()
        self._dtype, self._names = observation_dtype(spaces), spaces.input_names
        self._shape, self._item = (-1, *self._dtype.shape), self._dtype.base
        if not spaces.discrete:
            bounds = bounds_of(spaces.action)
            self._ranges = list(zip(bounds.low.ravel().tolist(), bounds.high.ravel().tolist(), strict=True))
        try:
            constants = [tensor.name for tensor in screen(model.onnx).graph.initializer]
            session = open_session(model.onnx + _mask_input(spaces.action.n) if "mask" in constants else model.onnx)
            self._run = session.run
            self._needs_mask = "mask" in [entry.name for entry in session.get_inputs()]
            # The first call is slow, and better spent here than in `act`.
            self._try_out(1)
            self._try_out(2)
            self._session, self._bound = session, list[_Bound]()
            self._bindable = not self._needs_mask and all(part.flags.aligned for part in self._blank()[1].values())
            self.best(bytes(self._dtype.itemsize), None)
        except Exception as error:  # The errors of onnxruntime and protobuf share no narrower base.
            raise MalformedError(f"version {self.version} is refused: {error}") from error

    def _try_out(self, count: int) -> None:
        trial, action = self.greedy(bytes(count * self._dtype.itemsize)), self.spaces.action
        fits = trial.shape == (count, *action.shape) and trial.dtype == action.dtype
        if not (fits and action_rule(action, trial)[1].all()):
            raise MalformedError(f"expected {count} {action.dtype} actions in {action}, got {trial!r}")

    def within_bounds(self, values: list[float]) -> bool:
        return all(low <= value <= high for value, (low, high) in zip(values, self._ranges, strict=True))

    def best(self, observation: bytes, allowed: NDArray[np.bool_] | None) -> Any:
        """`greedy` for one observation, as an int or a flat list. Buffers that stay bound save much of the time."""
        if allowed is not None or not self._bindable:
            return self.listed(self.greedy(observation, allowed))[0]
        try:
            bound = self._bound.pop()
        except IndexError:  # Each thread that acts at the same time needs its own.
            bound = self._bind()
        given, run, action = bound
        given[:] = observation
        run()
        best = action.tolist()
        self._bound.append(bound)
        return best

    def _blank(self) -> tuple[memoryview, dict[str, NDArray[Any]]]:
        """One observation's bytes, and each input as a view of them."""
        given = np.zeros((1, *self._dtype.shape), self._item)
        parts = {name: given[name] if self._dtype.names else given for name in self._names}
        return given.reshape(-1).view(np.uint8).data, parts

    def _bind(self) -> _Bound:
        space, binding, (given, parts) = self.spaces.action, self._session.io_binding(), self._blank()
        for name, part in parts.items():
            binding.bind_input(name, "cpu", 0, part.dtype, part.shape, part.ctypes.data)
        action = np.zeros((1, *space.shape), space.dtype)
        binding.bind_output("action", "cpu", 0, action.dtype, action.shape, action.ctypes.data)
        return given, partial(self._session.run_with_iobinding, binding), action.reshape(() if space.n else -1)

    def listed(self, actions: NDArray[Any]) -> list[Any]:
        return list((actions if self.spaces.action.n else actions.reshape(len(actions), -1)).tolist())

    def greedy(self, observations: bytes, allowed: NDArray[np.bool_] | None = None) -> NDArray[Any]:
        """The best action for each of some observations, laid end to end as rows hold them."""
        values = np.frombuffer(observations, self._item)
        if self._dtype.names:
            inputs = {key: column(values, key) for key in self._names}
        else:
            inputs = {"observation": values.reshape(self._shape)}
        if allowed is not None:
            inputs["mask"] = allowed
        elif self._needs_mask:
            inputs["mask"] = np.ones((1, self.spaces.action.n), np.bool_)
        actions: NDArray[Any] = self._run(["action"], inputs)[0]
        return actions
