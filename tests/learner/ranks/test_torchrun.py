"""Real ranks, under torchrun."""

import shutil
from contextlib import closing

import gymnasium
import numpy as np
import psutil
import pytest

from headrace_agents.environments import make_environments
from headrace_agents.evaluation import greedy_returns
from headrace_agents.policy import Policy
from headrace_infra.policies import read_version
from headrace_learner.checkpoints import contents
from headrace_schemas.control import Change
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import PolicyVersion
from tests.support.loop import Loop
from tests.support.ranks import agent_of_rank, kill_all, newest_parts, rank_process, torchrun
from tests.support.waiting import wait_until


class Pole:
    def __init__(self, agent, seed):
        self.agent, self.made, self._episode = agent, 0, None
        self._env = gymnasium.make("CartPole-v1")
        self._env.reset(seed=seed)

    def run(self, steps):
        for _ in range(steps):
            if not self._episode or self._episode.done:
                self._episode = self.agent.episode(self._env.reset()[0])
            self._episode.observe(*self._env.step(self._episode.act())[:4])
        self.made += steps
        self.agent.flush()


def feed(loop, poles, steps):
    """At the learner's pace."""
    for _ in range(steps // 250):
        for pole in poles:
            pole.run(250 // len(poles))
        made = loop.tried + sum(pole.made for pole in loop.poles)
        loop.until(lambda status, made=made: status.stored == made < status.wanted, "training to keep up")


def mean_return(loop):
    with closing(make_environments("CartPole-v1", 10)) as environments:
        return np.mean(greedy_returns(Policy(read_version(loop.cluster, loop.topics)), environments, 0))


@pytest.fixture(scope="module")
def story(broker, tmp_path_factory):
    """Two ranks, of which one starts with no steps and is later killed. In the end both are, and one resumes."""
    folder, seen = tmp_path_factory.mktemp("ranks"), {}
    with pytest.MonkeyPatch.context() as patch, Loop(folder, broker.bootstrap_servers) as loop:
        patch.setenv("HEADRACE_STATE_DIR", str(folder / "agent-state"))
        loop.configure(spaces={"env": "CartPole-v1"}, checkpoints={"interval_seconds": 1})
        torchrun(loop, restarts=1)
        loop.until(lambda status: status.live_version, "a first version")
        loop.poles = [Pole(agent_of_rank(loop, 1), 0)]
        feed(loop, loop.poles, 1500)
        seen["skewed"] = loop.status()
        loop.poles.append(Pole(agent_of_rank(loop, 0), 1))
        feed(loop, loop.poles, 1500)
        branch = loop.until(lambda status: status.checkpoint_at, "a checkpoint").branch
        rank_process(loop, 1).kill()
        loop.poles[0].run(100)
        loop.until(lambda status: status.branch > branch, "the ranks to start again")
        while seen.get("return", 0) < 475 and loop.status().stored < 80_000:
            feed(loop, loop.poles, 500)
            seen["return"] = mean_return(loop)
        seen["last"], seen["parts"] = loop.status(), newest_parts(loop)
        seen["stores"] = [loop.here("store info", "--rank", rank) for rank in range(2)]
        for pole in loop.poles:
            pole.run(100)
        kill_all(loop)
        for pole in loop.poles:
            pole.run(500)
        yield loop, seen | {"alone": loop.learn()}


def test_two_ranks_learn_cartpole_with_identical_weights_through_a_sigkill(story):
    _, seen = story
    first, second = (part.checkpoint for part in seen["parts"])
    weights = [contents.read_state(*part)["algorithm"] for part in seen["parts"]]

    assert seen["skewed"].updates > 200
    assert (seen["return"] >= 475, seen["last"].branch, seen["last"].alerts) == (True, 2, ())
    assert first.summary.progress.updates == second.summary.progress.updates > 0
    np.testing.assert_equal(*weights)
    assert [[entry["partition"] for entry in store["offsets"]] for store in seen["stores"]] == [[0], [1]]
    assert sum(store["stored"] for store in seen["stores"]) == seen["last"].stored


def test_one_rank_resumes_from_two_with_every_step_kept(story):
    loop, seen = story
    steps, made = loop.stored_steps(), loop.tried + sum(pole.made for pole in loop.poles)

    assert len(np.unique(steps[["episode", "index"]])) == len(steps) == made == seen["alone"]["stored"]
    assert (seen["alone"]["updates"], seen["alone"]["alerts"]) == (made // 4, [])
    assert loop.here("store verify")["steps"] == made


@pytest.mark.parametrize("by", ["two ranks", "one after two"])
def test_versions_are_rebuilt_bit_for_bit(story, tmp_path, by):
    loop, seen = story
    # An early version of two ranks comes from the seed, across the kill.
    manifests = (part.manifest for part in loop.records(loop.topics.policies, PolicyVersion))
    early = next(manifest.version for manifest in manifests if manifest.position.branch == 2)
    version, options = (early, ["--from-seed"]) if by == "two ranks" else (seen["alone"]["latest_version"], [])
    loop.here("reproduce", "--version", version, "--output", tmp_path / "rebuilt.onnx", *options)

    assert (tmp_path / "rebuilt.onnx").read_bytes() == loop.exported("--version", version)


def test_a_rebuild_from_the_seed_says_that_it_cannot_cross_a_change_of_ranks(story, tmp_path):
    loop, seen = story
    with pytest.raises(HeadraceError, match="went from 2 ranks to 1"):
        loop.here("reproduce", "--version", seen["alone"]["latest_version"], "--output", tmp_path / "x", "--from-seed")


def test_three_ranks_take_over_from_one_and_guard_repair_reconfigure_and_stop(loop):
    """The third has no partition at all."""
    rollout = {"strategy": "guarded", "interval_seconds": 0.1, "validation_steps": 50, "canary_share": 0.5}
    loop.configure(training={"min_steps": 100}, algorithm={"name": "bandit"}, rollout=rollout)
    loop.learn()
    loop.send(100)
    before = loop.learn()
    torchrun(loop, ranks=3)
    loop.until(lambda status: status.branch > before["branch"], "three ranks")
    agent, random = agent_of_rank(loop, 1, 3), np.random.default_rng(0)
    assert loop.status().device.endswith("× 3")

    def promoted():
        for observation in random.normal(size=(20, 4)):
            episode = agent.episode(observation)
            episode.observe(observation, float(episode.act()), True, False)
        agent.flush()
        assert loop.learner.running, loop.learner.last_lines(40)
        return any(change.kind == "promoted" for change in loop.records(loop.topics.history, Change))

    wait_until(promoted, "a canary to win on returns that only rank 1 has stored", 120)
    branch = loop.status().branch
    loop.configure(algorithm={"learning_rate": 1e-3})
    stored = loop.until(lambda status: status.branch > branch and not status.lag, "the new settings").stored
    forgotten = loop.here("forget", "--version", agent.version, "--version", 1, "--yes")["steps"]
    loop.until(lambda status: status.excluded == forgotten == stored - status.stored, "the repair")
    rank_process(loop, 2).terminate()

    assert loop.learner.process.wait(60) == 0, loop.learner.last_lines(40)
    assert wait_until(lambda: loop.status().state == "stopped", "the last status")
    assert [part.summary.seat.rank for part in newest_parts(loop)] == [0, 1, 2]


def test_an_edit_that_fails_in_one_ranks_round_is_refused_by_all_and_a_successor_is_left_alone(loop, tmp_path):
    algorithm = {"name": "tests.support.plugins:FailsInRankOne", "hidden": [8]}
    loop.configure(algorithm=algorithm, training={"min_steps": 100}, checkpoints={"mirrors": ["old"]})
    launcher = torchrun(loop, restarts=1)
    loop.until(lambda status: status.live_version, "a first version")
    loop.configure(algorithm={"batch_size": 512}, checkpoints={"mirrors": ["new"], "interval_seconds": 1000})
    loop.until(lambda status: status.branch == 2, "the new settings")
    loop.send(200)
    status = loop.until(lambda status: status.updates == 50, "updates under the old settings")
    assert "refused, and the old ones stay: rank 1: algorithm.name" in status.alerts[0]

    with Loop(tmp_path / "successor", loop.cluster.bootstrap_servers, loop.topics.name) as successor:
        successor.learn()
        assert launcher.process.wait(60) == 0, launcher.last_lines(40)
    assert launcher.log.read_text().count("rank 0 of 2 is waiting") == 1


@pytest.mark.long
def test_ranks_checkpoint_to_their_mirror_and_stop_when_torchrun_is_killed(loop):
    loop.configure(training={"min_steps": 100}, checkpoints={"mirrors": ["mirror"]})
    torchrun(loop)
    loop.until(lambda status: status.live_version, "a first version")
    loop.send(200)
    loop.until(lambda status: status.updates == 50, "updates")
    ranks = [rank_process(loop, rank) for rank in range(2)]
    loop.kill()
    wait_until(lambda: all(not one.is_running() or one.status() == psutil.STATUS_ZOMBIE for one in ranks), "the ranks")
    shutil.rmtree(loop.settings.data_dir)

    assert (loop.learn()["updates"], len(loop.stored_steps())) == (50, 200)


def test_variables_of_another_launcher_start_no_ranks(loop, monkeypatch):
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)

    assert loop.learn()["latest_version"] == 1
