"""Returns of an exported file, or of any rule, on the same fresh episodes."""

import numpy as np

from headrace_agents.policy import open_session

_SEED = 10**6


def returns_of(policy, environments):
    """`policy` is ONNX bytes, or a function from observations to actions."""
    if isinstance(policy, bytes):
        session = open_session(policy)
        return returns_of(lambda seen: session.run(["action"], {"observation": seen})[0], environments)
    seen, _ = environments.reset(seed=_SEED)
    returns, running = np.zeros(environments.num_envs), np.ones(environments.num_envs, bool)
    while running.any():
        seen, rewards, terminated, truncated, _ = environments.step(policy(seen))
        returns += rewards * running
        running &= ~(terminated | truncated)
    return returns
