"""Measures a policy's greedy return in a simulator. Nothing is published."""

import numpy as np

from headrace_agents.environments import Environments
from headrace_agents.packing import Packer
from headrace_agents.policy import Policy
from headrace_schemas.steps import pack_masks, unpack_masks


def greedy_returns(policy: Policy, environments: Environments, seed: int, max_steps: int = 100_000) -> list[float]:
    """The return of one episode in each environment."""
    observations, info = environments.reset(seed=seed)
    packer, count = Packer(policy.spaces), environments.num_envs
    returns, running = np.zeros(count), np.ones(count, bool)
    for _ in range(max_steps):
        allowed = None
        if "action_mask" in info:
            allowed = unpack_masks(pack_masks(info["action_mask"].astype(bool)), policy.spaces.action.n)
        actions = policy.greedy(packer.observations(observations, count), allowed)
        observations, rewards, terminated, truncated, info = environments.step(actions)
        returns += rewards * running
        running &= ~(terminated | truncated)
        if not running.any():
            break
    return [float(value) for value in returns]
