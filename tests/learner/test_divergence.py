import sys

import numpy as np
import onnx

from headrace_schemas.records import PolicyVersion

# A learner whose weights turn NaN in any round past update 300, for as long as the marker file exists.
SABOTAGED = """
import pathlib, sys
from headrace_cli.main import main
from headrace_learner.training.trainer import Trainer

marker, train = pathlib.Path(sys.argv.pop()), Trainer.train

def sabotaged(self, updates):
    if self.updates > 300 and marker.exists():
        self.assembly.state["online.weights"][0] = float("nan")
    return train(self, updates)

Trainer.train = sabotaged
main()
"""


def test_non_finite_weights_go_back_to_the_checkpoint_and_are_never_published(loop, tmp_path):
    marker = tmp_path / "sabotage"
    marker.touch()
    loop.configure(rollout={"interval_seconds": 0})
    loop.start()
    loop.send(1000)
    loop.until(lambda status: status.updates == 250, "the first updates")
    loop.stop()
    loop.send(1000, seed=1)

    loop.learner = loop.spawn("learner", [sys.executable, "-c", SABOTAGED, "learn", loop.config, marker])
    halted = loop.until(lambda status: "storing only" in status.reason, "training to halt")
    assert halted.updates == 250
    assert any("stopped being finite" in text for text in halted.alerts)
    assert any("diverged 3 times" in text for text in halted.alerts)

    marker.unlink()
    loop.configure(algorithm={"learning_rate": 5e-4})
    loop.until(lambda status: status.branch > halted.branch, "the restart")
    loop.send(1000, seed=2)
    loop.until(lambda status: status.updates >= 500 and status.live_version > halted.latest_version, "new versions")

    for part in loop.records(loop.topics.policies, PolicyVersion):
        for weights in onnx.ModelProto.FromString(part.model).graph.initializer:
            assert np.isfinite(onnx.numpy_helper.to_array(weights)).all()
