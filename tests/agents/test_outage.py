import json
import signal
import subprocess

import numpy as np
import pytest

from headrace_agents import DeliveryError, UnavailableError
from headrace_agents import courier as courier_module
from headrace_agents.spool import steps_in
from headrace_infra.kafka import Cluster
from tests.support.publisher import StandIn
from tests.support.scripts import run_script, script_command
from tests.support.waiting import wait_until

A = [1, 0, 0, 0]

KILLED = """
    agent = connect(timeout_seconds=0)
    record(agent, range(2000, 2100))
    sys.stdin.read()
"""
FAILING_DISK = """
    import json, resource
    agent = connect(timeout_seconds=0)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    record(agent, range(-100, 0))
    print(json.dumps(agent.close(0)))
"""


def play(agent, rewards):
    episode = agent.episode(A)
    for reward in rewards:
        assert episode.act() == episode.version % 3
        episode.observe(A, reward)


def spooled(folder):
    return sum(steps_in(file.name) for file in folder.glob("*/spool/*/[0-9]*"))


def test_agents_get_through_an_outage(own_broker, tmp_path, errors, caplog, monkeypatch):
    """One test, since stopping and starting Kafka is most of its cost. Each agent has a range of rewards."""
    state = tmp_path / "agent-state"
    with StandIn(Cluster(own_broker.bootstrap_servers)) as stand_in:
        stand_in.publish()
        survivor = stand_in.agent(state_dir=tmp_path / "survivor")
        bounded = stand_in.agent(state_dir=tmp_path / "bounded", spool_bytes=20_000)
        restarted = stand_in.agent()
        stand_in.swap(restarted)
        play(survivor, range(100))
        survivor.flush()

        # Kafka takes these but its answer never comes, or it never sees them.
        play(survivor, range(100, 200))
        own_broker.child.process.kill()
        own_broker.stop()

        play(survivor, range(200, 300))
        with pytest.raises(DeliveryError, match=r"steps are not acknowledged after 0.1 s.*They are kept"):
            survivor.flush(0.1)
        wait_until(lambda: spooled(tmp_path / "survivor") == survivor.delivery.waiting, "steps to reach the disk")

        play(restarted, range(1000, 1100))
        assert restarted.close(0.1) == (0, 100, 0)
        assert "100 steps stay in" in caplog.text
        assert spooled(state) == 100

        with subprocess.Popen(script_command(stand_in, KILLED), stdin=subprocess.PIPE) as killed:
            try:
                wait_until(lambda: spooled(state) == 200, "the child's steps to reach the disk")
            finally:
                killed.kill()
        assert killed.returncode == -signal.SIGKILL
        assert {path.stat().st_mode & 0o077 for path in state.rglob("*")} == {0}

        failing = run_script(stand_in, FAILING_DISK)
        assert json.loads(failing.stdout) == [0, 200, 100]
        assert "lost 100 steps" in failing.stderr
        assert "File too large" in failing.stderr
        assert not list(state.rglob("*.tmp"))

        with pytest.raises(UnavailableError, match="no answer from Kafka"):
            stand_in.agent(state_dir=tmp_path / "no-cache", timeout_seconds=0)
        successor = stand_in.agent(timeout_seconds=0)
        assert (successor.version, successor.delivery) == (2, (0, 200, 0))
        play(successor, range(3000, 3100))

        monkeypatch.setattr(courier_module, "MEMORY_BYTES", 2**20)
        monkeypatch.setattr(courier_module, "_FLYING_BYTES", 2**19)
        count = 50_000
        bounded.episode(A).record_many(np.zeros(count, int), np.zeros((count, 4)), np.full(count, 4000))
        wait_until(lambda: "the spool is at its limit" in errors() and "lost" in errors(), "the loss to be logged")
        assert sum(file.stat().st_size for file in (tmp_path / "bounded").glob("*/spool/*/*")) <= 20_000
        monkeypatch.undo()

        own_broker.start()
        survivor.flush(60)
        successor.flush(60)
        with pytest.raises(DeliveryError, match="steps were lost since the last flush"):
            bounded.flush(60)
        bounded.flush()

        rewards = stand_in.steps()["reward"]
        expected = [*range(300), *range(1000, 1100), *range(2000, 2100), *range(3000, 3100)]
        assert sorted(rewards[rewards < 4000]) == expected
        delivered = (rewards == 4000).sum()
        assert 0 < delivered < count
        assert bounded.delivery == (delivered, 0, count - delivered)
        assert (survivor.delivery, successor.delivery) == ((300, 0, 0), (300, 0, 0))
        assert spooled(state) == spooled(tmp_path / "survivor") == 0
        stand_in.swap(survivor)
        wait_until(lambda: successor.version == 3, "the agent that started on its cache to follow")
