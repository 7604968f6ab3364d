import sys
import uuid

import numpy as np
import pytest

from headrace_learner import plugins
from headrace_learner.plugins import PluginError
from headrace_learner.settings import RewardSettings
from headrace_learner.shaping import Shaper
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import PolicyVersion
from headrace_schemas.spaces import Space, Spaces
from tests.support.made_steps import SPACES, make_steps, make_trainer
from tests.support.tiny import CHOICE, actions_of, learn_from, prepare, q_values

SEEN = [1, 0]
TERMS = 'def terms(steps):\n    return {"sales": steps.reward, "wear": -steps.action}\n'


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Writes a module beside the settings file, as if for a new process, and gives the name of its `terms`."""
    name = f"own_{uuid.uuid4().hex[:8]}"
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    plugins.look_in(tmp_path)

    def write(source):
        (tmp_path / f"{name}.py").write_bytes(source.encode())
        sys.modules.pop(name, None)
        plugins._digest.cache_clear()
        return f"{name}:terms"

    return write


def test_changing_the_reward_function_relabels_what_is_stored(loop, write_module):
    loop.configure(rewards={"function": (name := write_module(TERMS)), "scales": {"wear": 0.5}})
    agent = prepare(loop, CHOICE, 30, ratio=20)
    for action in list(range(3)) * 10:
        agent.episode(SEEN).record(action, SEEN, 2 * action, terminated=True)
    first = learn_from(loop, agent)
    assert first["reward_terms"] == {"sales": 2, "wear": -0.5}
    assert q_values(loop.assembly(), [SEEN])[0] == pytest.approx([0, 1.5, 3], abs=0.05)

    # No new step comes, and the values are those of the new rewards alone.
    loop.configure(rewards={"scales": {"wear": 300}})
    second = loop.learn()
    assert q_values(loop.assembly(), [SEEN])[0] == pytest.approx([0, -298, -596], abs=10)
    assert actions_of(loop.exported(), [SEEN]) == [0]
    assert loop.stored_steps()["reward"].tolist() == [0, 2, 4] * 10
    assert loop.learn()["updates"] == second["updates"] == 1200

    named = {
        part.manifest.version: part.manifest.reward_function
        for part in loop.records(loop.topics.policies, PolicyVersion)
    }
    old, new = named[first["live_version"]], named[second["live_version"]]
    assert old != new
    assert set(named.values()) == {old, new}
    assert new.startswith(f"{name}@")
    assert new.encode() in loop.exported()

    reproduce = "reproduce", "--version", second["live_version"], "--output", loop.folder / "rebuilt.onnx"
    assert loop.here(*reproduce)["reward_function"] == new
    write_module(TERMS.replace("-steps", "+steps"))
    with pytest.raises(HeadraceError, match=f"shaped rewards with {old}, and the code here is"):
        loop.here(*reproduce, "--from-seed")
    assert loop.learn()["reward_terms"] == {"sales": 2, "wear": 300}


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ('return {"log": np.log(steps.reward)}', "got {'log': nan}"),
        ('assert (steps.reward >= 0).all(), "refund"\n    return {"log": np.log(steps.reward)}', ".py:3: refund"),
    ],
)
def test_steps_that_the_function_fails_on_are_kept_but_not_trained_on(loop, write_module, body, problem):
    loop.configure(rewards={"function": write_module(f"import numpy as np\ndef terms(steps):\n    {body}\n")})
    agent = prepare(loop, CHOICE, 31, ratio=20)
    for action, reward in [(0, 1), (1, np.e), (2, np.e**2)] * 10 + [(2, -1)]:
        agent.episode(SEEN).record(action, SEEN, reward, terminated=True)
    status = learn_from(loop, agent)

    assert status["stored"] == 31
    [alert] = status["alerts"]
    assert "fails on at least 1 steps" in alert
    assert problem in alert
    assert q_values(loop.assembly(), [SEEN])[0] == pytest.approx([0, 1, 2], abs=0.03)


@pytest.mark.parametrize(
    ("source", "scales", "message"),
    [
        ("def terms(steps:", {}, "SyntaxError"),
        ("import absent_library", {}, r"ModuleNotFoundError at own_\w+.py:1: No module named 'absent_library'"),
        ("", {}, "has no attribute 'terms'"),
        ("terms = 3", {}, "expected a class or a function, got int"),
        ("terms = lambda steps: steps.reward", {}, "expected a dict of 1 to 32 named terms, got ndarray"),
        ("terms = lambda steps: {'a': steps.reward.sum()}", {}, "term 'a': expected one value for each step"),
        ("terms = lambda steps: {'a': steps.observation[0]}", {}, "term 'a': expected one value for each step"),
        ("terms = lambda steps: {'a': steps.rewards}", {}, r"AttributeError at own_\w+.py:1"),
        (TERMS, {"waer": 2}, r"has no term 'waer', only \['sales', 'wear'\]"),
    ],
)
def test_a_faulty_reward_function_is_refused_at_the_start(write_module, source, scales, message):
    with pytest.raises(PluginError, match=f"^rewards.(function|scales): own_.*{message}"):
        Shaper(SPACES, RewardSettings(function=write_module(source), scales=scales))


def test_line_endings_and_a_scale_of_one_do_not_change_a_functions_hash(write_module):
    plain = Shaper(SPACES, RewardSettings(function=write_module(TERMS))).identity
    saved = RewardSettings(function=write_module(TERMS.replace("\n", "\r\n")), scales={"wear": 1})
    assert Shaper(SPACES, saved).identity == plain


def test_a_function_gets_a_dict_by_key_and_differences_that_do_not_wrap(write_module):
    spaces = Spaces.checked([Space("box", "uint8", key="queue")], Space.discrete(2))
    name = write_module("terms = lambda s: {'growth': s.next_observation['queue'] - s.observation['queue']}")
    steps = make_steps(1, spaces, observation=(5,), next_observation=(3,))
    assert Shaper(spaces, RewardSettings(function=name)).rewards(steps, True).tolist() == [-2]


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("network", "broken", r"algorithm.network: .*KeyError at plugins.py:\d+: 'width'"),
        (
            "network",
            "three_axes",
            r"algorithm.network: .*a row of features for each of 2 observations, got \[2, 2, 2\]",
        ),
        ("name", "Forgetful", r"algorithm.name: .*policy.network.1.weight would miss checkpoints"),
        ("name", "Absent", "algorithm.name: .*has no attribute 'Absent'"),
        ("network", "Branching", "cannot be exported to ONNX"),
    ],
)
def test_a_faulty_network_or_algorithm_is_refused_before_anything_is_published(loop, key, name, message):
    loop.configure(algorithm={key: f"tests.support.plugins:{name}"})
    with pytest.raises(HeadraceError, match=message):
        loop.learn()
    assert not loop.records(loop.topics.policies, PolicyVersion)


def test_a_kept_tensor_reaches_each_version(loop):
    agent = prepare(loop, CHOICE, 30, name="tests.support.plugins:Tabular", n_step=1, gamma=0)
    agent.episode(SEEN).record_many([0, 1, 2] * 10, [SEEN] * 30, [0, 0, 1] * 10)
    learn_from(loop, agent)
    assert actions_of(loop.exported(), [SEEN]) == [2]


def test_an_algorithm_that_returns_one_loss_is_told_what_to_return():
    trainer = make_trainer(None, algorithm={"name": "tests.support.plugins:OneLoss"})
    trainer.admit(make_steps(2))
    with pytest.raises(PluginError, match=r"OneLoss: .*an error for each step, in shape \[3, 128\]"):
        trainer.train(3)


def test_pretraining_on_steps_that_all_failed_gives_no_version_and_is_done_again(loop, write_module):
    failing = write_module("terms = lambda steps: {'a': steps.reward / 0}")
    loop.configure(rewards={"function": failing}, training={"pretrain_updates": 50})
    agent = prepare(loop, CHOICE, 3, closeness=0.1)
    agent.episode(SEEN).record_many([0, 1, 2], [SEEN] * 3, [0, 0, 1])
    assert learn_from(loop, agent)["live_version"] == 0
    write_module(TERMS)
    status = loop.learn()
    assert (status["live_version"], status["updates"]) == (1, 100)


def test_a_checkpoint_of_another_network_is_refused(write_module):
    source = "import torch\nterms = lambda spaces: torch.nn.LazyLinear({})"
    saved = make_trainer(None, algorithm={"network": write_module(source.format(8))}).snapshot()
    with pytest.raises(HeadraceError, match=r"does not fit the networks: for online\.weights"):
        make_trainer(None, algorithm={"network": write_module(source.format(9))}).restore(saved)


def test_a_name_from_the_log_runs_only_if_it_is_the_users_own(tmp_path, write_module):
    plugins.require_trusted({write_module(TERMS), "installed.by:them"}, {"installed.by:them"}, tmp_path)
    (tmp_path / "json.py").touch()
    with pytest.raises(PluginError, match="json:dumps was used then"):
        plugins.require_trusted({"json:dumps"}, set(), tmp_path)
