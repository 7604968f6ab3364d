import re

import numpy as np
import pytest

from headrace_agents import Agent, InputError

GOOD = [1, 0, 0, 0]
STEP = [
    ("observation", [1, 2, 3], "shape (3,)"),
    ("observation", [GOOD], "shape (1, 4)"),
    ("observation", [0, np.nan, 0, 0], "nan at [1]"),
    ("observation", np.array([0, 0, np.inf, 0], np.float32), "inf at [2]"),
    ("observation", np.array([3e38, 0, 0, 0], np.float32), "at [0]"),
    ("observation", [0, 0, 0, 1e300], "1e+300 at [3]"),
    ("observation", ["1", "2", "3", "4"], "'1'"),
    ("observation", [1j, 0, 0, 0], "1j"),
    ("observation", [[1], 2, 3, 4], "[1]"),
    ("observation", (np.zeros(4), {}), "{}"),
    ("observation", None, "None"),
    ("reward", float("nan"), "nan"),
    ("reward", -np.inf, "-inf"),
    ("reward", 10**400, "1000"),
    ("reward", "1", "'1'"),
    ("reward", np.ones(1), "array"),
    ("reward", np.complex64(1j), "1j"),
    ("reward", None, "None"),
    ("terminated", "no", "'no'"),
    ("terminated", None, "None"),
    ("truncated", 2, "2"),
    ("truncated", {}, "{}"),
]
ACTIONS = [(3, "3"), (-1, "-1"), (1.0, "1.0"), ("1", "'1'"), (np.ones(2, int), "array")]


def assert_each_refused(call, good, cases):
    for field, value, got in cases:
        with pytest.raises(InputError, match=rf"^{field}: expected .+[,;] got .*{re.escape(got)}"):
            call(**good | {field: value})


def assert_only_one_good_step(stand_in, agent):
    agent.flush()
    steps = stand_in.steps()
    assert (steps["index"].tolist(), steps["observation"].tolist(), steps["reward"].tolist()) == ([0], [GOOD], [5])


@pytest.mark.filterwarnings("error")
def test_observe_refuses_wrong_input_and_stays_usable(stand_in, agent):
    episode, good = agent.episode(GOOD), {"observation": [0, 0, 0, 0], "reward": 5}
    episode.act()
    assert_each_refused(episode.observe, good, STEP + [("applied", *case) for case in ACTIONS])
    episode.observe(**good)
    assert_only_one_good_step(stand_in, agent)


def test_record_refuses_wrong_input_and_stays_usable(stand_in, agent):
    episode, good = agent.episode(GOOD), {"action": 0, "observation": [0, 0, 0, 0], "reward": 5}
    probabilities = [("probability", value, repr(value)) for value in (0, 1.5, float("nan"), 1e-60, "1")]
    assert_each_refused(episode.record, good, STEP + probabilities + [("action", *case) for case in ACTIONS])
    episode.record(**good)
    assert_only_one_good_step(stand_in, agent)


def test_record_many_refuses_wrong_input_and_stays_usable(stand_in, agent):
    episode, good = agent.episode(GOOD), {"actions": [0], "observations": [[0, 0, 0, 0]], "rewards": [5]}
    cases = [
        ("actions", [], "[]"),
        ("actions", 1, "1"),
        ("actions", [0.5], "0.5"),
        ("actions", [3], "3 at [0]"),
        ("observations", GOOD, "shape (4,)"),
        ("observations", [[0, 0, np.nan, 0]], "nan at [0, 2]"),
        ("rewards", [1, 2], "shape (2,)"),
        ("rewards", [np.inf], "inf at [0]"),
        ("probabilities", [0], "0 at [0]"),
        ("probabilities", [np.nan], "nan at [0]"),
        ("terminated", [True], "[True]"),
    ]
    assert_each_refused(episode.record_many, good, cases)
    episode.record_many(**good)
    assert_only_one_good_step(stand_in, agent)


def test_the_agents_own_calls_refuse_wrong_input(agent):
    assert_each_refused(agent.episode, {}, [case for case in STEP if case[0] == "observation"])
    for call in (agent.flush, agent.close):
        assert_each_refused(call, {}, [("timeout_seconds", value, repr(value)) for value in (None, -1, "1")])
    agent.episode(GOOD).record(0, GOOD, 0)
    agent.flush(float("inf"))
    assert agent.delivery.acknowledged == 1


def test_calls_out_of_turn_are_refused(agent):
    episode = agent.episode(GOOD)
    with pytest.raises(InputError, match=r"expected act\(\) first"):
        episode.observe(GOOD, 0)
    episode.act()
    with pytest.raises(InputError, match=r"expected observe\(\) or record\(\)"):
        episode.act()
    episode.observe(GOOD, 0, terminated=True)
    for call in (episode.act, lambda: episode.observe(GOOD, 0), lambda: episode.record(0, GOOD, 0)):
        with pytest.raises(InputError, match="it has ended"):
            call()


def test_a_refused_batch_leaves_its_episodes_ready(stand_in, agent):
    episode, foreign = agent.episode(GOOD), stand_in.agent().episode(GOOD)
    for episodes in (episode, [episode, episode], [episode, GOOD], [episode, foreign]):
        with pytest.raises(InputError, match=r"^episodes: expected .+, got "):
            agent.act(episodes)
    assert agent.act([episode]) == [1]


def test_wrong_options_are_refused(stand_in):
    cases = [
        ("name", "a b", "'a b'"),
        ("bootstrap_servers", ["a"], "['a']"),
        ("agent_id", 7, "7"),
        ("agent_id", "x" * 201, "xxx"),
        ("timeout_seconds", None, "None"),
        ("state_dir", 3, "3"),
        ("spool_bytes", -1, "-1"),
        ("seed", "a", "'a'"),
    ]
    good = {"name": stand_in.topics.name, "bootstrap_servers": stand_in.cluster.bootstrap_servers}
    assert_each_refused(Agent, good, cases)
    assert stand_in.agent(seed=np.int64(1)).version == 1
