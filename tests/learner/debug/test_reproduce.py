import shutil

import pytest

from headrace_agents import HeadraceError
from tests.support.loop import expire


def test_a_version_is_rebuilt_from_a_checkpoint_after_retention_or_else_what_is_missing_is_named(loop):
    def reproduce(version):
        return loop.here("reproduce", "--version", version, "--output", loop.folder / "rebuilt.onnx")

    loop.configure(training={"min_steps": 50}, algorithm={"hidden": [16]}, rollout={"interval_seconds": 0})
    loop.learn()
    loop.send(500)
    early = loop.learn()["latest_version"]
    [checkpoint] = (row["id"] for row in loop.here("checkpoints list")["checkpoints"])
    expire(loop, loop.topics.transitions)
    with pytest.raises(HeadraceError, match=r"retention has removed offsets 0 to \d+ of .*\.transitions\[\d\]"):
        reproduce(early - 1)

    expire(loop, loop.topics.journal)
    loop.configure(algorithm={"learning_rate": 1e-4})
    loop.send(500, seed=1)
    middle = loop.learn()["latest_version"] - 1
    rebuilt = reproduce(middle)
    assert (rebuilt["checkpoint"], rebuilt["rounds"] > 0) == (checkpoint, True)
    assert (loop.folder / "rebuilt.onnx").read_bytes() == loop.exported("--version", middle)
    with pytest.raises(HeadraceError, match="retention has removed its record"):
        reproduce(early - 1)
    shutil.rmtree(loop.settings.loop_dir / "checkpoints")
    with pytest.raises(HeadraceError, match=r"retention has removed branch 2, round \d+ from .*journal, and no checkp"):
        reproduce(middle)
