"""Turns a torch policy into a self-contained ONNX model. The graph is exported once, then refilled."""

import msgspec
import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from headrace_agents.policy import open_session
from headrace_agents.screening import screen
from headrace_learner.algorithms.assembly import Assembly
from headrace_learner.release.onnx_graph import cached_graph, example_inputs
from headrace_learner.training.snapshot import Progress
from headrace_schemas.actions import to_unit
from headrace_schemas.errors import HeadraceError

_ABOUT = (
    "A Headrace policy. It takes raw observations, in batches of any size, and gives the greedy action for each. "
    "The metadata describes the spaces."
)


class OnnxExporter:
    def __init__(self, assembly: Assembly, loop: str) -> None:
        self._assembly, self._loop = assembly, loop
        self._weights = assembly.policy.state_dict()
        self._graph = cached_graph(assembly)
        self._check()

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

    def _check(self) -> None:
        """An export can succeed and still have fixed the batch size, or folded a weight into a constant."""
        policy, spaces, model = self._assembly.policy, self._assembly.spaces, self.export(Progress(masked=True))
        try:
            screen(model)
            session = open_session(model)
            for batch in (1, 32):
                inputs = example_inputs(spaces, batch)
                [actions] = session.run(["action"], inputs)
            if spaces.discrete:
                session.run(["action"], inputs | {"mask": inputs["mask"].repeat(batch, 0)})
        except Exception as error:  # The errors of onnxruntime share no narrower base.
            raise HeadraceError(f"agents could not run the policy's ONNX export: {error}") from error
        device = self._assembly.device
        with torch.no_grad():
            expected = policy(*(torch.from_numpy(values).to(device) for values in inputs.values())).cpu().numpy()
        if spaces.discrete:
            agree = (actions == expected).mean() >= 0.5  # Rounding may break a near tie the other way.
        else:
            agree = np.allclose(to_unit(actions, spaces.action), to_unit(expected, spaces.action), atol=0.02)
        if not agree:
            raise HeadraceError("the policy's ONNX export does not choose the actions that torch does")
