"""Every kind of space, from the SDK through Kafka and the store to an exported file."""

import copy
import json
from itertools import cycle

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text, Tuple
from gymnasium.vector.utils import batch_space

from headrace_agents import HeadraceError
from headrace_agents.environments import from_gymnasium, observation_in
from headrace_agents.policy import Policy
from headrace_infra.policies import read_version
from headrace_schemas.actions import to_unit
from headrace_schemas.steps import observations
from tests.support.kinds import ACTIONS, OBSERVATIONS
from tests.support.tiny import CHOICE, actions_of, learn_from, prepare
from tests.support.waiting import wait_until

PAIRS = [*zip(OBSERVATIONS, cycle(ACTIONS)), ("dict", "box"), ("radius", "scalar"), ("radius", "discrete")]


def registered(loop, observation, action):
    class Declared(gymnasium.Env):
        observation_space, action_space = observation, action

    gymnasium.register(loop.topics.name, Declared)
    return {"env": loop.topics.name}


def samples(space, count, seed):
    many = batch_space(copy.deepcopy(space), count)
    many.seed(seed)
    return many.sample()


@pytest.mark.parametrize(("observed", "acted"), PAIRS)
def test_the_exported_file_gives_the_torch_policys_actions_on_raw_observations(loop, observed, acted, capfd):
    observation, action = OBSERVATIONS.get(observed, Dict(kind=Discrete(3), radius=Box(0, 9, ()))), ACTIONS[acted]
    loop.configure(spaces=registered(loop, observation, action), algorithm={"batch_size": 16})
    loop.configure(training={"min_steps": 60}, kafka={"partitions": 1})
    loop.learn()
    agent, seen = loop.agent(seed=0), samples(observation, 61, 0)
    episode = agent.episode(observation_in(seen, 0))
    for number in range(1, 61):
        assert action.contains(episode.act())
        episode.observe(observation_in(seen, number), number % 7)
    status = learn_from(loop, agent)
    assert (status["stored"], status["rejected"]) == (60, 0)
    given = list(seen.values()) if isinstance(seen, dict) else [seen]
    for stored, values in zip(observations(loop.stored_steps(), "next_observation"), given, strict=True):
        assert stored.dtype == values.dtype
        assert (stored == values[1:]).all()

    capfd.readouterr()
    session, policy = onnxruntime.InferenceSession(loop.exported()), loop.assembly().policy
    assert not capfd.readouterr().err
    fresh = samples(observation, 200, 1)
    inputs = fresh if isinstance(fresh, dict) else {"observation": fresh}
    assert [entry.name for entry in session.get_inputs()] == list(inputs)
    [actions] = session.run(["action"], inputs)
    mask = [torch.ones(1, action.n, dtype=torch.bool)] if agent.spaces.discrete else []
    with torch.no_grad():
        expected = policy(*map(torch.from_numpy, inputs.values()), *mask).numpy()
    assert batch_space(action, 200).contains(actions)
    if agent.spaces.discrete:
        assert (actions == expected).all()
    else:
        assert to_unit(actions, agent.spaces.action) == pytest.approx(to_unit(expected, agent.spaces.action), abs=1e-4)
    acting = Policy(read_version(loop.cluster, loop.topics))
    for row in map(agent.serving.packer.observation, (observation_in(fresh, number) for number in range(20))):
        assert acting.best(row, None) == acting.listed(acting.greedy(row))[0]
    # The normalisation suits these values: they are neither all clipped nor all alike.
    features = policy.inputs(list(map(torch.from_numpy, inputs.values())))
    assert 0.3 < features.std(0).median() < 15
    assert len(session.run(["action"], {name: values[:1] for name, values in inputs.items()})[0]) == 1
    facts = session.get_modelmeta().custom_metadata_map
    assert [part["dtype"] for part in json.loads(facts["headrace.spaces"])["observation"]] == [v.dtype for v in given]
    assert (facts["headrace.version"], facts["headrace.masked"]) == (str(status["live_version"]), "false")


def test_a_mask_works_from_the_first_version_and_is_required_once_it_has_been_used(loop):
    loop.configure(exploration={"start": 0.0})
    agent = prepare(loop, CHOICE, 30, ratio=10, name="bandit")
    for action in list(range(3)) * 10:
        episode = agent.episode([0, 0])
        assert episode.act(mask=np.arange(3) == action) == action
        episode.observe([0, 0], [3, 2, 1][action], terminated=True)
    version = learn_from(loop, agent)["live_version"]

    model, masks = loop.exported(), np.array([[1, 1, 1], [0, 1, 1], [0, 0, 1]], bool)
    assert actions_of(model, np.zeros((3, 2)), mask=masks).tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match=r"Required inputs \(\['mask'\]\)"):
        actions_of(model, np.zeros((3, 2)))
    wait_until(lambda: agent.version == version, "the trained version")
    assert agent.act([agent.episode([0, 0]) for _ in range(3)], [None, masks[1], masks[2]]) == [0, 1, 2]
    assert agent.episode([0, 0]).act() == 0
    assert loop.here("store sample", "--count", 1)["steps"][0]["mask"].count(True) == 1


def test_a_small_image_task_is_learned(loop):
    """The bright spot is in one of three bands, and naming the band pays."""
    image = {"type": "box", "shape": [12, 12, 3], "dtype": "uint8"}
    agent, random = prepare(loop, CHOICE, 600, 0.5, image, name="bandit", batch_size=32), np.random.default_rng(0)
    pictures = random.integers(60, size=(800, 12, 12, 3), dtype=np.uint8)
    row, column = random.integers(12, size=(2, 800))
    pictures[np.arange(800), row, column] = 255
    for picture, band, action in zip(pictures[:600], row // 4, random.integers(3, size=600), strict=False):
        agent.episode(picture).record(action, picture, action == band, terminated=True)
    learn_from(loop, agent)

    [actions] = onnxruntime.InferenceSession(loop.exported()).run(["action"], {"observation": pictures[600:]})
    assert (actions == row[600:] // 4).mean() > 0.8
    assert any(isinstance(layer, torch.nn.Conv2d) for layer in loop.assembly().policy.modules())


@pytest.mark.parametrize(
    ("observation", "action", "named"),
    [
        (Tuple([Discrete(2)]), Discrete(2), r"observation: Tuple\("),
        (Dict({"note": Text(5)}), Discrete(2), r"observation\['note'\]: Text\("),
        (Dict({"a": Dict({"b": Discrete(2)})}), Discrete(2), r"observation\['a'\]: Dict\("),
        (Discrete(3, start=1), Discrete(2), r"observation: Discrete\(3, start=1\)"),
        (Discrete(3), MultiDiscrete([2, 2]), r"action: MultiDiscrete\("),
        (Discrete(3), Box(0, np.inf, (1,)), "action: expected finite bounds"),
        (Discrete(3), Box(0, 5, (1,), np.int32), "action: box.* of int32"),
    ],
)
def test_an_unsupported_space_is_refused_by_name(observation, action, named):
    with pytest.raises(HeadraceError, match=named):
        from_gymnasium(observation, action)
