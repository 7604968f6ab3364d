"""Measures a policy's greedy return in a simulator. Nothing is published."""

import numpy as np

from headrace_agents.environments import Environments
from headrace_agents.policy import Policy

_MAX_STEPS = 100_000


def greedy_returns(policy: Policy, environments: Environments, seed: int) -> list[float]:
    """The return of one episode in each environment."""
    observations, _ = environments.reset(seed=seed)
    returns, running = np.zeros(environments.num_envs), np.ones(environments.num_envs, bool)
    for _ in range(_MAX_STEPS):
        actions = policy.greedy(observations.astype(np.float32).tobytes())
        observations, rewards, terminated, truncated, _ = environments.step(actions)
        returns += rewards * running
        running &= ~(terminated | truncated)
        if not running.any():
            break
    return [float(value) for value in returns]
