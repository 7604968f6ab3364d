"""Tasks small enough to work out by hand. Each has a control that differs in one thing, and gets other values."""

import numpy as np
import pytest
import torch

from headrace_agents import HeadraceError
from headrace_learner.algorithms.sac import squashed_sample
from tests.support.tiny import CHOICE, LEVER, actions_of, in_reward_units, learn_from, prepare, q_values
from tests.support.waiting import wait_until

FIRST, SECOND = STATES = [[1, 0], [0, 1]]
ENDINGS = {"terminated": {"terminated": True}, "truncated": {"truncated": True}}


@pytest.mark.parametrize(
    ("ending", "values"), [("terminated", [1, 0.5, 0.5, 1, 2, 0]), ("truncated", [2, 2.5, 2.5, 3, 4, 2])]
)
def test_dqn_learns_a_corridor(loop, ending, values):
    """In the first state action 0 leads on, and the others end with 0.5. The second pays 1, 2 or 0, and ends."""
    agent = prepare(loop, CHOICE, 6, ratio=100, gamma=0.5)
    for place, reward in enumerate([0, 0.5, 0.5, 1, 2, 0]):
        agent.episode(STATES[place // 3]).record(place % 3, SECOND, reward, **ENDINGS[ending] if place else {})
    learn_from(loop, agent)
    assert q_values(loop.assembly(), STATES).ravel() == pytest.approx(values, abs=0.05)


@pytest.mark.parametrize(("ending", "values"), [("terminated", [1, 0, 2, 1]), ("truncated", [2, 1, 4, 3])])
def test_sac_learns_two_levers_in_a_row(loop, ending, values):
    """The best positions are 15, which pays 0, and then 25, which pays 2. Missing by 10 costs 1."""
    agent, random = prepare(loop, LEVER, 400, ratio=5, gamma=0.5, n_step=1), np.random.default_rng(0)
    for first, second in random.uniform(10, 30, (200, 2)):
        episode = agent.episode(FIRST)
        episode.record(first, SECOND, -(((first - 15) / 10) ** 2))
        episode.record(second, SECOND, 2 - ((second - 25) / 10) ** 2, **ENDINGS[ending])
    learn_from(loop, agent)

    assembly = loop.assembly()
    sac, features = assembly.algorithm, assembly.inputs([torch.tensor([FIRST, FIRST, SECOND, SECOND]).float()])
    critics = in_reward_units(assembly, sac.critic(features, torch.tensor([[-0.5], [0.5], [0.5], [-0.5]])))
    assert critics.ravel().tolist() == pytest.approx(values * 2, abs=0.12)
    assert actions_of(loop.exported(), STATES).ravel() == pytest.approx([15, 25], abs=0.7)
    # The temperature has moved to where the entropy is −1.
    heads = sac.actor(features).repeat(2000, 1)
    noise = torch.randn(len(heads), 1, generator=torch.Generator().manual_seed(0))
    assert -squashed_sample(heads, noise)[1].mean().item() == pytest.approx(-1, abs=0.25)


def test_the_density_of_a_squashed_sample_is_that_of_torchs_distributions():
    heads, noise = torch.tensor([[0.3, -1.0, -0.5, 0.2]]), torch.tensor([[0.7, -1.2]])
    action, log_density = squashed_sample(heads, noise)
    normal = torch.distributions.Normal(heads[:, :2], heads[:, 2:].exp())
    reference = torch.distributions.TransformedDistribution(normal, torch.distributions.TanhTransform())
    torch.testing.assert_close(log_density, reference.log_prob(action).sum(1))


@pytest.mark.parametrize(("name", "values"), [("bandit", [10, 20, 0]), ("dqn", [30, 40, 20])])
def test_the_bandit_values_a_rare_jackpot_at_its_mean_and_ignores_what_follows(loop, name, values):
    """Action 0 always pays 10, and action 1 pays 400 once in 20. DQN adds half the value of the next step."""
    agent = prepare(loop, CHOICE, 300, ratio=3, name=name, gamma=0.5, batch_size=512, learning_rate=0.001)
    for number in range(300):
        agent.episode(FIRST).record(action := number % 3, FIRST, [10, 400 * (number % 20 == 0), 0][action])
    learn_from(loop, agent)
    assert q_values(loop.assembly(), [FIRST])[0] == pytest.approx(values, abs=4)


@pytest.mark.parametrize(("overridden", "best"), [(True, 2), (False, 0)])
def test_training_uses_the_applied_action(loop, overridden, best):
    agent = prepare(loop, CHOICE, 30, ratio=10, name="bandit")
    for number in range(30):
        applied = 2 - number % 3 if overridden else None
        agent.episode(FIRST).record(number % 3, FIRST, number % 3 == 0, terminated=True, applied=applied)
    learn_from(loop, agent)
    assert actions_of(loop.exported(), [FIRST]) == [best]


@pytest.mark.parametrize(("masked", "value"), [(True, 1.8), (False, 90)])
def test_masked_action_in_the_target(loop, masked, value):
    """The next state's values are 100, 1 and 2. Where it follows the first state, the 100 may be masked."""
    agent = prepare(loop, CHOICE, 7, ratio=150, gamma=0.9, n_step=1)
    for action, reward in enumerate([100, 1, 2]):
        agent.episode(SECOND).record(action, SECOND, reward, terminated=True)
    for action, reward in [(1, 1), (2, 2)]:
        episode = agent.episode(FIRST)
        episode.record(0, SECOND, 0)
        episode.record(action, SECOND, reward, terminated=True, mask=[not masked, True, True])
    learn_from(loop, agent)
    assert q_values(loop.assembly(), [FIRST])[0, 0] == pytest.approx(value, abs=0.3)


@pytest.mark.parametrize(("closeness", "best"), [(0.1, 1), (1.0, 0), (0.0, 2)])
def test_dqn_keeps_to_actions_that_the_logs_take_often_enough(loop, closeness, best):
    """The controller mostly takes action 0, though 1 is better. Action 2 was tried once, and got lucky."""
    loop.configure(training={"pretrain_updates": 500})
    agent = prepare(loop, CHOICE, 101, closeness=closeness)
    for action in [0] * 70 + [1] * 30 + [2]:
        agent.episode(FIRST).record(action, FIRST, [1, 2, 9][action], terminated=True)
    learn_from(loop, agent)
    assert actions_of(loop.exported("--version", 1), [FIRST]) == [best]


@pytest.mark.parametrize(
    ("closeness", "scatter", "least", "most"), [(0.1, 1, 15.5, 17), (0.1, 0, 14.9, 15.1), (0.0, 1, 20, 30)]
)
def test_sac_strays_from_the_logs_only_as_far_as_they_scatter(loop, closeness, scatter, least, most):
    """The controller sets the lever around 15, and there a higher one pays more."""
    loop.configure(training={"pretrain_updates": 700})
    agent = prepare(loop, LEVER, 200, closeness=closeness)
    for lever in 15 + scatter * np.random.default_rng(0).uniform(-2, 2, 200):
        agent.episode(FIRST).record(lever, FIRST, lever, terminated=True)
    learn_from(loop, agent)
    assert least < actions_of(loop.exported("--version", 1), [FIRST]).item() < most


def test_nothing_acts_until_the_first_version_has_learned_from_the_logs(loop):
    loop.configure(training={"pretrain_updates": 300})
    agent = prepare(loop, CHOICE, 10, ratio=0.1, closeness=0.5)
    episode = agent.episode(FIRST)
    assert agent.version == loop.learn()["live_version"] == 0
    with pytest.raises(HeadraceError, match="no version to act on"):
        episode.act()
    with pytest.raises(HeadraceError, match=r"no version .* has been published yet"):
        loop.exported()

    episode.record_many([2] * 10, [FIRST] * 10, [1] * 10)
    status = learn_from(loop, agent)
    assert (status["live_version"], status["updates"]) == (1, 300)
    wait_until(lambda: agent.version == 1, "the first version")
    episode.act()
    assert episode.version == 1


def test_closeness_that_is_switched_on_later_is_pretrained_before_it_acts(loop):
    agent = prepare(loop, CHOICE, 30, ratio=10, name="bandit")
    agent.episode(FIRST).record_many([0, 1, 2] * 10, [FIRST] * 30, [0, 0, 1] * 10)
    before = learn_from(loop, agent)
    loop.configure(algorithm={"closeness": 0.5}, training={"pretrain_updates": 200}, rollout={"interval_seconds": 0})
    after = loop.learn()
    assert (after["updates"], after["live_version"]) == (500, before["live_version"] + 1)
    assert actions_of(loop.exported(), [FIRST]) == [2]
    loop.configure(algorithm={"closeness": 0})
    assert loop.learn()["updates"] == 500
