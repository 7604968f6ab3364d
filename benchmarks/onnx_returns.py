"""Returns of an exported file, or of any rule, on the same fresh episodes."""

from benchmarks.targets import FRESH_SEED, episode_returns
from headrace_agents.policy import open_session


def returns_of(policy, environments):
    """`policy` is ONNX bytes, or a function from observations to actions."""
    if isinstance(policy, bytes):
        session = open_session(policy)
        return returns_of(lambda seen: session.run(["action"], {"observation": seen})[0], environments)
    return episode_returns(policy, environments, FRESH_SEED)
