import copy

import pytest
import torch
from torch.nn.functional import huber_loss
from torch.nn.utils import parameters_to_vector

from headrace_learner.algorithms.adam import FlatAdam
from headrace_learner.algorithms.batches import Batches
from headrace_learner.algorithms.dqn import DQN
from headrace_learner.algorithms.networks import Dueling
from headrace_learner.settings import AlgorithmSettings
from headrace_schemas.spaces import Spaces
from tests.support.made_steps import CPU, SPACES


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def make_dqn(spaces=SPACES, device=CPU, **settings):
    return DQN(spaces, AlgorithmSettings(**settings), device, "eager")


def random_batches(updates, size, shape=(2,)):
    observation, following = torch.randn(2, updates, size, *shape)
    reward, discount, weight = torch.rand(3, updates, size)
    return Batches(observation, torch.randint(3, (updates, size)), 6 * reward - 3, discount, following, weight)


@pytest.mark.parametrize(("double", "target"), [(True, 1 + 0.5 * 4), (False, 1 + 0.5 * 10)])
def test_double_targets_let_the_online_network_pick(double, target):
    dqn = make_dqn(hidden=(), dueling=False, double=double)
    dqn.state()["online"].copy_(torch.tensor([0] * 6 + [1, 3, 2]))
    dqn.state()["target"].copy_(torch.tensor([0] * 6 + [10, 4, 7]))
    batches = random_batches(1, 2)._replace(reward=torch.ones(1, 2), discount=torch.tensor([[0.5, 0]]))
    assert dqn.targets(batches).tolist() == [[target, 1]]


def test_dueling_adds_centred_advantages_to_the_value():
    assert Dueling(3)(torch.tensor([[10.0, 1, 2, 6]]))[0].tolist() == pytest.approx([8, 9, 13])


def test_flat_adam_follows_torch_adam():
    ours = torch.randn(7)
    theirs = ours.clone().requires_grad_()
    adam, reference = FlatAdam(ours, 0.01), torch.optim.Adam([theirs], 0.01)
    for size in torch.cat([adam.step_sizes(0, 20), adam.step_sizes(20, 30)]):
        theirs.grad = torch.randn(7)
        adam.step(theirs.grad.split(4), size)
        reference.step()
    torch.testing.assert_close(ours, theirs.detach())


def test_update_follows_the_gradient_of_the_weighted_huber_loss():
    dqn, batches = make_dqn(), random_batches(1, 64)
    twin, targets = copy.deepcopy(dqn.online), dqn.targets(batches)[0]
    values = twin(batches.observation[0])[torch.arange(64), batches.action[0]]
    losses = huber_loss(values, targets, reduction="none")
    gradient = parameters_to_vector(torch.autograd.grad((losses * batches.weight[0]).mean(), list(twin.parameters())))
    errors, loss = dqn.learn(batches, 0)
    assert errors.abs().min() < 1 < errors.abs().max()
    torch.testing.assert_close(dqn.state()["adam_mean"] / 0.1, gradient)
    torch.testing.assert_close((errors[0], loss), (values - targets, losses.mean()))


def test_target_network_moves_by_its_rate_for_each_update():
    dqn = make_dqn(target_rate=0.5)
    before = dqn.state()["target"].clone()
    dqn.learn(random_batches(2, 8), 0)
    online = parameters_to_vector(dqn.online.parameters())
    assert not torch.equal(online, before)
    torch.testing.assert_close(dqn.state()["target"], 0.25 * before + 0.75 * online)


@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
def test_observations_of_any_rank_are_learned_from_and_acted_on(shape):
    dqn, batches = make_dqn(Spaces.of(shape, 3)), random_batches(2, 5, shape)
    assert dqn.learn(batches, 0)[0].shape == (2, 5)
    assert dqn.policy(batches.observation[0]).shape == (5,)


def test_update_stays_on_its_device_and_reads_no_value_back():
    """A CUDA graph needs both. Meta tensors have no values, and do not mix with the CPU's."""
    meta = torch.device("meta")
    errors, loss = make_dqn(device=meta).learn(Batches(*(part.to(meta) for part in random_batches(2, 4))), 0)
    assert errors.device == loss.device == meta
