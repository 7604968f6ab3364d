"""One policy version, loaded and ready to act."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace_agents.screening import screen
from headrace_infra.policies import Model
from headrace_schemas.errors import MalformedError

# onnxruntime reports to its makers by default, and reads this switch only as it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime


def open_session(onnx: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    # An agent is a guest in someone's service: no thread pool, and no spinning on its cores.
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    # Left to guess, onnxruntime also takes a format of its own, which `screen` cannot read.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return onnxruntime.InferenceSession(onnx, options, providers=["CPUExecutionProvider"])


class Policy:
    """Safe to call from many threads."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.version = model.manifest.version
        self.spaces = spaces = model.manifest.spaces
        spaces.require_supported()
        self._shape = (-1, *spaces.observation_shape)
        try:
            screen(model.onnx)
            self._run = open_session(model.onnx).run
            # The first call is slow, and better spent here than in `act`.
            self._try_out(1)
            self._try_out(2)
        except Exception as error:  # The errors of onnxruntime and protobuf share no narrower base.
            raise MalformedError(f"version {self.version} is refused: {error}") from error

    def _try_out(self, count: int) -> None:
        trial = self.greedy(bytes(count * 4 * self.spaces.observation_size))
        choices = self.spaces.action.n
        if trial.shape != (count,) or trial.dtype != np.int64 or not 0 <= min(trial) <= max(trial) < choices:
            raise MalformedError(f"expected {count} int64 actions from 0 to {choices - 1}, got {trial!r}")

    def greedy(self, observations: bytes) -> NDArray[np.int64]:
        """The best action for each of some float32 observations, laid end to end."""
        inputs = {"observation": np.frombuffer(observations, np.float32).reshape(self._shape)}
        actions: NDArray[np.int64] = self._run(["action"], inputs)[0]
        return actions
