"""Turns a torch policy into a self-contained ONNX model. The graph is exported once, then refilled."""

from typing import Any

import msgspec
import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from headrace_agents.policy import open_session
from headrace_agents.screening import screen
from headrace_learner.algorithms.assembly import Assembly
from headrace_learner.algorithms.policy import DiscretePolicy
from headrace_learner.release.onnx_graph import cached_graph, example_inputs
from headrace_learner.training.snapshot import Progress
from headrace_schemas.actions import to_unit
from headrace_schemas.errors import HeadraceError
from headrace_schemas.steps import Steps, observations, unpack_masks

_ABOUT = (
    "A Headrace policy. It takes raw observations, in batches of any size, and gives the greedy action for each. "
    "The metadata describes the spaces."
)
# Rounding may break a near tie the other way.
_TIE, _BOX_TOLERANCE = 1e-3, 0.02


class UnsoundError(HeadraceError):
    """A policy's outputs are not finite, or its export does not give them."""


class OnnxExporter:
    def __init__(self, assembly: Assembly, loop: str) -> None:
        self._assembly, self._loop = assembly, loop
        self._weights = assembly.policy.state_dict()
        self._graph = cached_graph(assembly)
        self.size = self._check()

    def export(self, progress: Progress, **source: object) -> bytes:
        """The model with the policy's weights as they are now. `source` names the version or the checkpoint."""
        model, spaces = onnx.ModelProto.FromString(self._graph), self._assembly.spaces
        for initializer in model.graph.initializer:
            if initializer.name in self._weights:
                initializer.raw_data = self._weights[initializer.name].cpu().numpy().tobytes()
        if spaces.discrete and not progress.masked:
            # Until a loop has used masks, the input is a constant, which an agent can turn back into one.
            del model.graph.input[-1]
            model.graph.initializer.append(numpy_helper.from_array(np.ones((1, spaces.action.n), np.bool_), "mask"))
        facts = {
            "loop": self._loop,
            **source,
            "spaces": msgspec.json.encode(spaces).decode(),
            "masked": str(progress.masked).lower(),
            "algorithm": self._assembly.settings.name,
            "reward_function": progress.reward_function,
            "steps": progress.steps,
            "updates": progress.updates,
        }
        model.doc_string = _ABOUT
        helper.set_model_props(model, {f"headrace.{key}": str(fact) for key, fact in facts.items() if fact is not None})
        data: bytes = model.SerializeToString(deterministic=True)
        return data

    def verify(self, model: bytes, steps: Steps | None) -> None:
        """Compare an export of the weights as they are now with torch, on real steps if there are any."""
        spaces, inputs = self._assembly.spaces, example_inputs(self._assembly.spaces, 32)
        if steps is not None:
            inputs |= dict(zip(spaces.input_names, observations(steps, "observation"), strict=True))
            if spaces.discrete and steps["mask"].any():
                inputs["mask"] = unpack_masks(steps["mask"], spaces.action.n)
        self._compare(inputs, _run(model, [inputs])[0])

    def _check(self) -> int:
        """An export can succeed and still have fixed the batch size, or folded a weight into a constant."""
        spaces, model = self._assembly.spaces, self.export(Progress(masked=True))
        trials = [example_inputs(spaces, 32), example_inputs(spaces, 1)]
        if spaces.discrete:
            trials.append(trials[0] | {"mask": trials[0]["mask"].repeat(32, 0)})
        self._compare(trials[0], _run(model, trials, screened=True)[0])
        return len(model)

    @torch.no_grad()
    def _compare(self, inputs: dict[str, NDArray[Any]], actions: NDArray[Any]) -> None:
        policy, space = self._assembly.policy, self._assembly.spaces.action
        given = [torch.from_numpy(values).to(self._assembly.device) for values in inputs.values()]
        if isinstance(policy, DiscretePolicy):
            scores = policy.masked_scores(*given).cpu().numpy()
            outputs = scores.max(1)
            chosen = scores[np.arange(len(scores)), actions % space.n]
            agree = np.allclose(chosen, outputs, _TIE, _TIE)
        else:
            outputs = policy(*given).cpu().numpy()
            agree = np.allclose(to_unit(actions, space), to_unit(outputs, space), atol=_BOX_TOLERANCE)
        if not np.isfinite(outputs).all():
            raise UnsoundError("the policy's outputs are not finite")
        if not agree:
            raise UnsoundError("the policy's ONNX export does not choose the actions that torch does")


def _run(model: bytes, trials: list[dict[str, NDArray[Any]]], screened: bool = False) -> list[NDArray[Any]]:
    try:
        if screened:
            screen(model)
        session = open_session(model)
        names = [entry.name for entry in session.get_inputs()]
        return [session.run(["action"], {name: inputs[name] for name in names})[0] for inputs in trials]
    except Exception as error:  # The errors of onnxruntime share no narrower base.
        raise UnsoundError(f"agents could not run the policy's ONNX export: {error}") from error
