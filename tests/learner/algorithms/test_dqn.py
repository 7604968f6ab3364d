import copy

import pytest
import torch
from torch.nn.functional import huber_loss
from torch.nn.utils import parameters_to_vector

from headrace_learner.algorithms import Batches, kit
from headrace_learner.algorithms.networks import Dueling
from headrace_learner.algorithms.optimiser import Optimiser
from tests.support.by_hand import linear_dqn, make_dqn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def random_batches(updates, size):
    observation, following = torch.randn(2, updates, size, 2)
    reward, discount, weight = torch.rand(3, updates, size)
    action, masks = torch.randint(3, (updates, size)), torch.ones(2, updates, size, 3, dtype=torch.bool)
    return Batches(observation, action, 60 * reward - 30, discount, following, weight, *masks)


@pytest.mark.parametrize(("double", "target"), [(True, 1 + 0.5 * 4), (False, 1 + 0.5 * 10)])
def test_double_targets_let_the_online_network_pick(double, target):
    dqn = linear_dqn([0] * 6 + [1, 3, 2], [0] * 6 + [10, 4, 7], double=double)
    batches = random_batches(1, 2)._replace(reward=torch.ones(1, 2), discount=torch.tensor([[0.5, 0]]))
    assert dqn.targets(batches).tolist() == [[target, 1]]


def test_dueling_adds_centred_advantages_to_the_value():
    assert Dueling(3)(torch.tensor([[10.0, 1, 2, 6]]))[0].tolist() == pytest.approx([8, 9, 13])


def test_the_scores_that_are_exported_differ_from_the_values_by_one_number_for_each_state():
    (dqn, _), batches = make_dqn(), random_batches(1, 64)
    gaps = dqn.online(batches.observation[0]) - dqn.policy(batches.observation[0], batches.mask[0])
    torch.testing.assert_close(gaps, gaps[:, :1].expand_as(gaps))


def test_targets_in_pieces_are_those_of_the_whole_round(monkeypatch):
    (dqn, _), batches = make_dqn(), random_batches(5, 8)
    whole = dqn.targets(batches)
    monkeypatch.setattr(kit, "_CACHED_VALUES", 1)
    torch.testing.assert_close(dqn.targets(batches), whole)


def test_the_optimiser_follows_torch_adamw():
    ours = torch.nn.Linear(3, 2)
    theirs = copy.deepcopy(ours)
    optimiser, reference = Optimiser(ours, 0.01, 0.1), torch.optim.AdamW(theirs.parameters(), 0.01, weight_decay=0.1)
    for inputs in torch.randn(50, 4, 3):
        optimiser.step(ours(inputs).square().mean())
        reference.zero_grad()
        theirs(inputs).square().mean().backward()
        reference.step()
    torch.testing.assert_close(optimiser.weights, parameters_to_vector(theirs.parameters()))


def test_update_follows_the_gradient_of_the_weighted_huber_loss():
    (dqn, state), batches = make_dqn(), random_batches(1, 64)
    twin, targets = copy.deepcopy(dqn.online), dqn.targets(batches)[0]
    values = twin(batches.observation[0])[torch.arange(64), batches.action[0]]
    losses = huber_loss(values, targets, reduction="none", delta=10.0)
    gradient = parameters_to_vector(torch.autograd.grad((losses * batches.weight[0]).mean(), list(twin.parameters())))
    errors = dqn.learn(batches)
    assert errors.abs().min() < 10 < errors.abs().max()
    torch.testing.assert_close(state["online.adam_mean"] / 0.1, gradient)
    torch.testing.assert_close(errors[0], values - targets)


def test_target_network_moves_by_its_rate_for_each_update():
    dqn, state = make_dqn(target_rate=0.5)
    before = state["target.weights"].clone()
    dqn.learn(random_batches(2, 8))
    online = parameters_to_vector(dqn.online.parameters())
    assert not torch.equal(online, before)
    torch.testing.assert_close(state["target.weights"], 0.25 * before + 0.75 * online)
