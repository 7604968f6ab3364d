"""A DQN whose values are set by hand, with no normalisation around it."""

import torch

from headrace_learner.algorithms import Kit
from headrace_learner.algorithms.dqn import DQN
from headrace_learner.settings import AlgorithmSettings
from tests.support.made_steps import CPU, SPACES


def make_dqn(**settings):
    kit = Kit(SPACES, AlgorithmSettings(**settings), CPU, "eager")
    return DQN(kit), kit.state


def linear_dqn(online, target=None, **settings):
    """Each network is two weights for each of three actions, then three biases."""
    dqn, state = make_dqn(hidden=(), dueling=False, **settings)
    state["online.weights"].copy_(torch.tensor(online))
    state["target.weights"].copy_(torch.tensor(target or online))
    return dqn


def target_of(dqn, raw):
    return dqn.targets(raw._replace(next_observation=raw.next_observation[0]))[0].tolist()
