import json
import signal
import subprocess

import gymnasium
import numpy as np
import psutil
import pytest

from headrace_agents.policy import open_session
from tests.support.loop import HEADRACE, headrace
from tests.support.waiting import wait_until


def test_the_demo_solves_cartpole_and_leaves_a_policy_and_a_plot(tmp_path):
    result = headrace("demo", "--dir", tmp_path, "--json")
    document = json.loads(result.stdout)

    assert document["solved"]
    assert document["mean_return"] >= 475
    assert document["steps"] >= 1000
    assert document["seconds"] > 0
    assert all(figure in result.stderr for figure in ("return", "steps/s", "loss", "ε", "lag", "version"))
    assert (tmp_path / "learning-curve.png").read_bytes().startswith(b"\x89PNG")

    session, env, steps = open_session((tmp_path / "policy.onnx").read_bytes()), gymnasium.make("CartPole-v1"), 0
    for seed in range(10):
        observation, done = env.reset(seed=seed)[0], False
        while not done:
            action = session.run(["action"], {"observation": observation[np.newaxis]})[0][0]
            observation, _, terminated, truncated, _ = env.step(action)
            steps, done = steps + 1, terminated or truncated
    assert steps / 10 > 350


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "sigkill"])
def test_an_interrupted_demo_leaves_no_process_behind(tmp_path, number):
    output = tmp_path / "output"
    with output.open("w") as file:
        command = [*HEADRACE, "demo", "--dir", tmp_path / "demo", "--target", "501", "--max-seconds", "120"]
        demo = subprocess.Popen(command, stdout=file, stderr=file)
    try:
        wait_until(lambda: output.read_text().count("steps/s") > 1, "the loop to run", 120)
        children = psutil.Process(demo.pid).children(recursive=True)
        demo.send_signal(number)
        demo.wait(120)
    finally:
        demo.kill()

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert len(children) == 4
    if number == signal.SIGINT:
        assert not any(map(alive, children))
        assert "Traceback" not in output.read_text()
    wait_until(lambda: not any(map(alive, children)), "the orphans to stop", 120)


def test_the_demo_overwrites_nothing_that_it_did_not_make(tmp_path):
    (tmp_path / "headrace.toml").write_text("mine")
    result = headrace("demo", "--dir", tmp_path, check=False)

    assert "that no demo made" in result.stderr
    assert (tmp_path / "headrace.toml").read_text() == "mine"


@pytest.mark.parametrize(
    ("env", "cause"), [("Blackjack-v1", "is not supported"), ("CartPol-v1", "Did you mean: `CartPole`")]
)
def test_an_environment_that_cannot_be_run_is_refused_before_anything_starts(tmp_path, env, cause):
    result = headrace("demo", "--env", env, "--dir", tmp_path / "demo", check=False)

    assert (result.returncode, (tmp_path / "demo").exists()) == (1, False)
    assert cause in result.stderr
