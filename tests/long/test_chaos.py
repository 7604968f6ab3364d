import sys

import pytest

from tests.long.chaos import Chaos
from tests.support.loop import Loop


@pytest.mark.skipif(sys.platform != "linux", reason="the full disk needs prlimit")
@pytest.mark.timeout(900)
@pytest.mark.long
def test_one_fault_of_every_kind_loses_and_doubles_nothing(own_broker, tmp_path):
    with Loop(tmp_path, own_broker.bootstrap_servers) as loop:
        chaos = Chaos(loop, own_broker, seed=1)
        fired = chaos.run(len(chaos.faults))
        acknowledged, status = chaos.settle()
        rebuilt = loop.run("reproduce", "--version", status["latest_version"], "--output", tmp_path / "rebuilt.onnx")

    assert len(fired) == len(chaos.faults) >= 14
    assert 0 < acknowledged <= status["stored"]
    assert rebuilt["updates"] == status["updates"] > 0
