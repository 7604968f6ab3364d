import itertools
import logging
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from headrace_agents import HeadraceError
from headrace_agents import runner as runner_module
from headrace_agents.runner import Patience, Runner
from headrace_agents.simulation import Simulation
from tests.support.waiting import wait_until


class Counter(gymnasium.Env):
    """Counts from 0 to `length`. `on_step` is called in each step, and gives its reward and a value to observe."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, length=7, truncates=False, on_step=lambda: (1, 0)):
        self.length, self.truncates, self.on_step = length, truncates, on_step

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.array([0, 0, 0, self.length], np.float32), {}

    def step(self, action):
        self.count += 1
        reward, value = self.on_step()
        observation, ended = np.array([self.count, value, 0, self.length], np.float32), self.count == self.length
        return observation, reward, ended and not self.truncates, ended and self.truncates, {}


def sent_without_joins(stand_in, agent):
    agent.flush()
    steps = stand_in.steps()
    assert (steps["observation"][:, 0] == steps["index"]).all()
    assert (steps["next_observation"][:, 0] == steps["index"] + 1).all()
    return steps


def runner_of(agent, faults, **patience):
    """Steps pay their number, counted over all environments. `faults` maps a number to what happens then."""
    numbers = itertools.count()

    def on_step():
        number = next(numbers)
        return number, faults.get(number, lambda: 0)()

    def make():
        return SyncVectorEnv([lambda: Counter(on_step=on_step)])

    return Runner(agent, make, lambda: 5, Patience(backoff_seconds=0.001, **patience))


def raising(error):
    def fault():
        raise error

    return fault


def reports(caplog):
    return [(entry.levelno, entry.getMessage()) for entry in caplog.records if entry.name == runner_module.__name__]


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_the_last_observation_is_never_the_reset_one(stand_in, agent, mode):
    environments = SyncVectorEnv([Counter, lambda: Counter(3, truncates=True)], copy=False, autoreset_mode=mode)
    SyncVectorEnv([Counter], autoreset_mode=next(other for other in AutoresetMode if other != mode))
    simulation = Simulation(agent, environments)
    taken = sum(simulation.step() for _ in range(30))

    steps = sent_without_joins(stand_in, agent)
    count, length = steps["next_observation"][:, 0], steps["next_observation"][:, 3]
    assert len(steps) == steps["reward"].sum() == taken
    assert (steps["terminated"] == (count == 7)).all()
    assert (steps["truncated"] == (count == 3) & (length == 3)).all()
    assert min(steps["terminated"].sum(), steps["truncated"].sum()) >= 3


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (raising(OSError("unplugged")), "OSError: unplugged"),
        (raising(SystemExit(3)), "SystemExit: 3"),
        (lambda: np.nan, "got nan at [1]"),
    ],
)
def test_a_failed_step_is_not_repeated_and_ends_its_episode(stand_in, agent, caplog, fault, reason):
    runner = runner_of(agent, {3: fault})
    runner.run(threading.Event(), max_steps=6)

    steps = sent_without_joins(stand_in, agent)
    assert steps["reward"].tolist() == [0, 1, 2, 4, 5, 6]
    assert steps["index"].tolist() == [0, 1, 2, 0, 1, 2]
    assert (len(set(steps["episode"])), runner.failures) == (2, 1)
    [(level, message)] = reports(caplog)
    assert level == logging.WARNING
    assert reason in message


def test_a_hung_environment_is_left_behind(stand_in, agent, caplog):
    release = threading.Event()
    runner = runner_of(agent, {3: lambda: release.wait(60)}, timeout_seconds=1)
    runner.run(threading.Event(), max_steps=6)
    assert sent_without_joins(stand_in, agent)["reward"].tolist() == [0, 1, 2, 4, 5, 6]
    assert "no answer in 1 s" in caplog.text

    # A late answer is a step that did happen, in the episode that it belongs to.
    release.set()
    wait_until(lambda: runner.steps == 7, "the late answer")
    steps = sent_without_joins(stand_in, agent)
    assert (steps["reward"][-1], steps["episode"][-1]) == (3, steps["episode"][0])


def test_failures_in_a_row_back_off_and_become_errors(agent, caplog):
    faults = dict.fromkeys([0, 1, 2, 3, 5], raising(OSError("unplugged")))
    runner_of(agent, faults, max_backoff_seconds=0.005).run(threading.Event(), max_steps=2)
    levels, messages = zip(*reports(caplog), strict=True)
    assert levels == (logging.WARNING, logging.WARNING, logging.ERROR, logging.ERROR, logging.WARNING)
    assert [float(message.split()[-2]) for message in messages] == [0.001, 0.002, 0.004, 0.005, 0.001]


def test_the_runner_gives_up_when_too_many_calls_hang(agent, monkeypatch):
    monkeypatch.setattr(runner_module, "_MAX_HUNG", 2)
    release = threading.Event()
    runner = Runner(agent, lambda: release.wait(60), lambda: 1, Patience(0.01, backoff_seconds=0))
    with pytest.raises(HeadraceError, match="2 environment calls have never returned"):
        runner.run(threading.Event())
    release.set()


def test_a_close_that_hangs_does_not_restart_a_finished_run(agent):
    release = threading.Event()

    class Stuck(Counter):
        def close(self):
            release.wait(60)

    runner = Runner(agent, lambda: SyncVectorEnv([Stuck]), lambda: 1, Patience(1))
    runner.run(threading.Event(), max_steps=2)
    release.set()
    assert (runner.steps, runner.failures) == (2, 0)


def test_the_runner_takes_only_the_steps_it_is_allowed(agent):
    stop, grants = threading.Event(), [2, 0, 0, 3]

    def allowance():
        if grants:
            return grants.pop()
        stop.set()
        return 0

    runner = Runner(agent, lambda: SyncVectorEnv([Counter]), allowance)
    runner.run(stop)
    assert agent.close().acknowledged == runner.steps == 5
