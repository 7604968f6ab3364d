"""From observations to actions: one inference, then exploration."""

from collections.abc import Sequence
from random import Random
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headrace_agents.exploration import bounded_noise, epsilon_greedy
from headrace_agents.serving import Serving
from headrace_schemas.steps import BASELINE, LIVE, mask_bytes, unpack_masks

# An int, or an array for a Box. Which one is known only at run time, and a union would need a cast at every use.
Action: TypeAlias = Any


class Choice(NamedTuple):
    action: Action
    packed: bytes
    """The action as a row holds it."""
    probability: float
    version: int = 0
    rollout: int = 0
    exploration: float = 0.0
    arm: int = BASELINE


def choose(serving: Serving, observations: bytes, masks: bytes, randoms: Sequence[Random]) -> list[Choice]:
    """Observations and masks lie end to end, as rows hold them. Each has a source of random numbers."""
    policy, rollout, level = serving
    space, choices = policy.spaces.action, []
    allowed: NDArray[np.bool_] | None = None
    if masks.strip(b"\0"):
        allowed = unpack_masks(np.frombuffer(masks, np.uint8).reshape(-1, mask_bytes(policy.spaces)), space.n)
    greedy = policy.greedy(observations, allowed)
    if space.n:
        for place, best in enumerate(greedy.tolist()):
            options = range(space.n) if allowed is None else allowed[place].nonzero()[0].tolist()
            if best not in options:
                raise policy.misbehaved(best, f"an action from 0 to {space.n - 1} that the mask allows")
            number, chance = epsilon_greedy(best, options, level, randoms[place])
            choices.append(Choice(number, number.to_bytes(4, "little"), chance, policy.version, rollout, level, LIVE))
        return choices
    for best, random in zip(greedy.reshape(len(greedy), -1).tolist(), randoms, strict=True):
        if not policy.within_bounds(best):
            raise policy.misbehaved(best, f"an action in {space}")
        values, density = bounded_noise(best, space, level, random)
        action = np.array(values, space.dtype).reshape(space.shape)
        choices.append(Choice(action, action.tobytes(), density, policy.version, rollout, level, LIVE))
    return choices
