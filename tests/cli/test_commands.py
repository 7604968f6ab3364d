import re
import subprocess
import sys

import numpy as np
import pytest

from headrace_agents.policy import open_session
from headrace_infra.broker.server import free_port
from headrace_infra.kafka import Cluster
from tests.support.loop import HEADRACE, Loop, headrace
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def live(broker, tmp_path_factory):
    """A running learner that has had 1,500 steps from `headrace agent`."""
    folder = tmp_path_factory.mktemp("live")
    with pytest.MonkeyPatch.context() as patch, Loop(folder, broker.bootstrap_servers) as loop:
        patch.setenv("HEADRACE_STATE_DIR", str(folder / "agent-state"))
        loop.configure(spaces={"env": "CartPole-v1"}, checkpoints={"interval_seconds": 0.5})
        loop.start()
        loop.agent_report = loop.run("agent", "--max-steps", 1500, "--seed", 0)
        loop.until(lambda status: status.updates == 375 and status.checkpoint_at, "the updates")
        yield loop


def test_agent_reports_what_became_of_its_steps(live):
    assert live.agent_report == {"steps": 1500, "failures": 0, "acknowledged": 1500, "waiting": 0, "lost": 0}


def test_status_gives_the_counters_as_json_and_as_text(live):
    status = live.run("status")

    assert (status["stored"], status["rejected"], status["updates"], status["lag"]) == (1500, 0, 375, 0)
    assert status["epsilon"] == pytest.approx(1 - 0.95 * 0.15)
    assert status["episodes"] > 0
    assert 1 < status["live_version"] <= status["latest_version"]
    assert status["rss_bytes"] > 0
    assert re.search(r"stored +1,500", headrace("status", live.config).stdout)


def test_export_runs_in_plain_onnxruntime_at_any_batch_size(live, tmp_path):
    assert live.run("export", "--version", 1, "--output", tmp_path / "first.onnx")["updates"] == 0
    model = (tmp_path / "first.onnx").read_bytes()

    for batch in (1, 7):
        (actions,) = open_session(model).run(["action"], {"observation": np.ones((batch, 4), np.float32)})
        assert actions.shape == (batch,)
    assert b"site-packages" not in model
    assert "there is no version 9999" in live.refusal("export", "--version", 9999, "--output", tmp_path / "none")


def test_store_commands_work_beside_the_learner(live):
    info, sample = live.run("store info"), live.run("store sample", "--count", 5, "--seed", 0)["steps"]

    assert (info["stored"], info["held"]) == (1500, 1500)
    assert live.run("store verify")["steps"] == 1500
    assert [(step["reward"], step["arm"], len(step["observation"])) for step in sample] == [(1, "live", 4)] * 5
    assert "observation" in headrace("store", "sample", live.config).stdout


def test_checkpoints_are_listed_and_damage_fails_verification(live):
    rows = live.run("checkpoints list")["checkpoints"]
    assert 0 < rows[0]["steps"] <= 1500

    (live.settings.loop_dir / "checkpoints" / "0-1.checkpoint").write_bytes(b"rubbish")
    result = headrace("checkpoints", "verify", live.config, check=False)
    assert result.returncode == 1
    assert "damaged" in result.stdout


def test_other_spaces_under_the_same_name_are_refused_without_fencing_the_learner(live, tmp_path):
    with Loop(tmp_path, live.cluster.bootstrap_servers, live.topics.name) as other:
        other.configure(spaces={"env": "Acrobot-v1"})
        assert "A new problem needs a new name" in other.refusal("learn")
        assert "but the loop's policy has" in other.refusal("agent")
    assert live.learner.running


def test_max_episodes_stops_the_learner_once_it_has_learned_from_them(loop):
    loop.configure(spaces={"env": "CartPole-v1"}, training={"min_steps": 100})
    loop.spawn("agent", [*HEADRACE, "agent", loop.config])
    status = loop.run("learn", "--max-episodes", 30)

    assert status["episodes"] >= 30
    assert status["updates"] == status["stored"] // 4
    assert (status["state"], status["live_version"]) == ("stopped", status["latest_version"])


def test_init_writes_a_file_that_loads_and_never_overwrites(tmp_path):
    headrace("init", "--name", "pricing", cwd=tmp_path)
    written = (tmp_path / "headrace.toml").read_text()

    assert 'name = "pricing"' in written
    assert "exists already" in headrace("init", cwd=tmp_path, check=False).stderr
    assert "spaces.env: required" in headrace("agent", "headrace.toml", cwd=tmp_path, check=False).stderr
    assert (tmp_path / "headrace.toml").read_text() == written


def test_a_loop_that_was_never_started_and_a_wrong_address_each_get_one_line(loop):
    assert "start the learner with `headrace learn`" in loop.refusal("status")

    address = f"127.0.0.1:{free_port()}"
    loop.configure(kafka={"bootstrap_servers": address})
    (line,) = loop.refusal("learn").splitlines()
    assert f"no answer from Kafka at {address}" in line


def test_kafka_runs_in_the_foreground_until_it_is_told_to_stop(loop, tmp_path):
    child = loop.spawn("kafka", [*HEADRACE, "kafka", "--dir", tmp_path / "kafka", "--port", 0])
    address = wait_until(lambda: re.search(r"ready at (\S+),", child.log.read_text()), "the broker")[1]
    admin = Cluster(address).admin()

    assert len(admin.list_topics(timeout=30).brokers) == 1
    assert child.stop() == 0
    assert free_port(int(address.split(":")[1]))


def test_help_loads_nothing_heavy():
    code = "import sys, headrace_cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()

    assert not {"torch", "numpy", "confluent_kafka", "pydantic", "onnxruntime"} & set(loaded)
