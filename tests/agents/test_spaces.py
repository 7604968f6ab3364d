"""Masks, Box actions, Dicts and dtypes in the SDK."""

from collections import Counter

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from onnx import TensorProto, helper, numpy_helper

from headrace_agents import HeadraceError
from headrace_agents.environments import from_gymnasium
from headrace_agents.packing import Packer
from headrace_agents.simulation import Simulation
from headrace_schemas.spaces import Space, Spaces
from headrace_schemas.steps import unpack_masks
from tests.agents.test_wrong_input import assert_each_refused
from tests.support.publisher import StandIn, serialised

Q = {"q": [3, 2, 1], "count": 0}
MASKED = from_gymnasium(Dict({"q": Box(-9, 9, (3,)), "count": Discrete(9)}), Discrete(3))
LEVERS = Spaces.checked(
    [Space("box", "float32", (2,))], Space("box", "float32", (2,), low=(0.1, -100), high=(0.3, 100))
)


def model(nodes, inputs, output, constants=()):
    values = [helper.make_tensor_value_info(*entry) for entry in (*inputs, output)]
    tensors = [numpy_helper.from_array(value, name) for name, value in constants]
    return serialised(helper.make_graph(nodes, "policy", values[:-1], values[-1:], tensors))


@pytest.fixture
def masked(cluster):
    """A loop whose Q values are the observation's `q`, with ε 0.1."""
    nodes = [
        helper.make_node("Where", ["mask", "q", "never"], ["values"]),
        helper.make_node("ArgMax", ["values"], ["action"], axis=1, keepdims=0),
    ]
    inputs = [("count", TensorProto.INT64, ["batch"]), ("q", TensorProto.FLOAT, ["batch", 3])]
    constants = [("mask", np.ones((1, 3), bool)), ("never", np.array(-np.inf, np.float32))]
    with StandIn(cluster, MASKED) as made:
        made.publish(model(nodes, inputs, ("action", TensorProto.INT64, ["batch"]), constants), 0.1)
        yield made


@pytest.fixture
def levers(cluster):
    """A loop whose action is the observation, clipped widely, with noise of a tenth of the range."""
    nodes, constants = (
        [helper.make_node("Max", ["observation", "least"], ["action"])],
        [("least", np.float32([0.1, -999]))],
    )
    ends = [(name, TensorProto.FLOAT, ["batch", 2]) for name in ("observation", "action")]
    with StandIn(cluster, LEVERS) as made:
        made.publish(model(nodes, ends[:1], ends[1], constants), 0.1)
        yield made


def test_masked_action_chosen(masked):
    agent = masked.agent(seed=0)
    episode = agent.episode(Q)
    for _ in range(4000):
        episode.act(mask=[False, True, True])
        episode.observe(Q, 0)
    agent.flush()

    steps = masked.steps()
    counts = Counter(steps["action"].tolist())
    assert (counts[0], counts[2] / 4000) == (0, pytest.approx(0.05, abs=0.01))
    assert steps["probability"] == pytest.approx(np.array([0, 0.95, 0.05])[steps["action"]])
    assert (unpack_masks(steps["mask"], 3) == [False, True, True]).all()


def test_wrong_masks_are_refused_and_the_episode_stays_usable(masked):
    agent = masked.agent(seed=0)
    episode = agent.episode(Q)
    cases = [([0, 0, 0], "all 3 masked"), ([1, 1], "shape (2,)"), ([0, 1, 2], "2 at [2]"), ([0, -np.inf, 0], "-inf")]
    assert_each_refused(episode.act, {}, [("mask", *case) for case in cases])
    assert_each_refused(
        agent.act, {"episodes": [episode]}, [("masks", [[0, 0, 0]], "all 3"), ("masks", [1, 1, 1], "3")]
    )
    good = {"action": 1, "observation": Q, "reward": 0, "mask": [0, 1, 0]}
    assert_each_refused(episode.record, good, [("action", 2, "2"), ("next_mask", [0, 0, 0], "all 3 masked")])
    many = {"actions": [1, 2], "observations": [Q, Q], "rewards": [0, 0], "masks": [[0, 1, 0], [0, 0, 1]]}
    assert_each_refused(episode.record_many, many, [("actions", [1, 1], "1 at [1]"), ("masks", [[1, 1, 1]], "shape")])

    episode.record_many(**many, next_mask=[1, 0, 0])
    assert (episode.act(), episode.probability) == (0, 1)
    episode.observe(Q, 0, terminated=True, applied=2, next_mask=[0, 0, 0])
    agent.flush()
    steps = masked.steps()
    assert (steps["mask"].ravel().tolist(), steps["next_mask"].ravel().tolist()) == ([2, 4, 1], [0, 1, 0])
    assert steps["applied"].tolist() == [1, 2, 2]


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_simulation_passes_on_dicts_and_action_masks(masked, mode):
    class Turns(gymnasium.Env):
        observation_space, action_space = Dict({"q": Box(-9, 9, (3,)), "count": Discrete(9)}), Discrete(3)

        def reset(self, *, seed=None, options=None):
            self.count = -1
            observation, *_, info = self.step(None)
            return observation, info

        def step(self, action):
            self.count += 1
            info = {"action_mask": np.int8(np.arange(3) == self.count % 3)}
            return {"q": np.float32([3, 2, 1]), "count": self.count}, 0, False, self.count == 4, info

    simulation = Simulation(agent := masked.agent(), SyncVectorEnv([Turns, Turns], autoreset_mode=mode))
    for _ in range(12):
        simulation.step()
    agent.flush()

    steps = masked.steps()
    assert (steps["action"] == steps["index"] % 3).all()
    assert (steps["next_observation"]["count"] == steps["index"] + 1).all()
    assert (steps["next_mask"][:, 0] == 1 << (steps["index"] + 1) % 3).all()


def test_box_noise_is_uniform_within_its_share_of_the_range_and_the_bounds(levers):
    agent = levers.agent(seed=0)
    episodes = [agent.episode([0.3, 10]) for _ in range(2000)]
    actions = np.float64(agent.act(episodes))

    assert actions.min(0) == pytest.approx([0.28, -10], rel=0.01)
    assert actions.max(0) == pytest.approx([0.3, 30], rel=0.01)
    assert actions[:, 0].max() <= 0.3 < float(np.float32(0.3))
    assert actions.mean(0) == pytest.approx([0.29, 10], rel=0.07)
    assert episodes[0].probability == pytest.approx(10 * 5)


def test_box_actions_are_checked_and_logged_as_chosen_and_as_applied(levers):
    agent = levers.agent(seed=0)
    episode, good = agent.episode([0.2, 0]), {"observation": [0, -200], "reward": 0}
    chosen = (action := episode.act()).tolist()
    action[:] = 0
    cases = [([0.31, 0], "0.31 at [0]"), ([0.2, np.nan], "nan at [1]"), ([0.2, 1e300], "1e+300"), (0.2, "shape ()")]
    assert_each_refused(episode.observe, good, [("applied", *case) for case in cases] + [("next_mask", [1], "[1]")])
    episode.observe(**good, applied=[0.3, 100])
    with pytest.raises(HeadraceError, match=r"version 1 chose \[.*, -200.0\], not an action in box"):
        episode.act()
    episode.record([0.1, -100], **good, probability=2.5)
    agent.flush()

    steps = levers.steps()
    assert steps["action"][0].tolist() == chosen
    assert (steps["applied"] == np.float32([[0.3, 100], [0.1, -100]])).all()
    assert steps["probability"][1] == 2.5


@pytest.mark.filterwarnings("error")
def test_values_that_a_dtype_cannot_hold_are_refused_by_key():
    parts = {"image": Box(0, 255, (2,), np.uint8), "half": Box(0, 1, (), np.float16), "on": MultiBinary(2)}
    packer = Packer(from_gymnasium(Dict(parts | {"kind": Discrete(3), "id": Box(0, 9, (), np.uint64)}), Discrete(2)))
    good = {"image": [0.0, 255.0], "half": 0.5, "on": [True, False], "kind": np.int8(2), "id": 7}
    cases = [("image", [0.5, 1]), ("image", [256, 0]), ("image", [-1, 0]), ("image", [np.nan, 0]), ("half", 70_000)]
    for key, value in [*cases, ("on", [2, 0]), ("kind", 3), ("kind", 1.5), ("kind", "a"), ("id", -1)]:
        with pytest.raises(HeadraceError, match=rf"^observation\['{key}'\]: expected"):
            packer.observation(good | {key: value})
    wrong = [({"image": [0, 0]}, "no 'half'"), (good | {"more": 1}, "also 'more'"), ([1], "[1]")]
    assert_each_refused(lambda observation: packer.observation(observation), {}, [("observation", *w) for w in wrong])

    stacked = {key: [value, value] for key, value in good.items()}
    assert packer.observations(stacked, 2) == packer.observations([good, good], 2) == 2 * packer.observation(good)
