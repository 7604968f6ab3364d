"""From observations to actions: one inference for each policy, or the baseline; then exploration."""

import math
from random import Random
from typing import Any, TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace_agents.checks import InputError
from headrace_agents.deferred import Later, Piece
from headrace_agents.exploration import bounded_noise, epsilon_greedy
from headrace_agents.policy import Policy
from headrace_agents.serving import Serving, Sight
from headrace_schemas.errors import HeadraceError
from headrace_schemas.spaces import Space, Spaces
from headrace_schemas.steps import BASELINE, CANDIDATE, LIVE, mask_bytes, unpack_masks

# An int, or an array for a Box. Which one is known only at run time, and a union would need a cast at every use.
Action: TypeAlias = Any


class Asked(Struct, gc=False):
    sight: Sight
    mask: Piece
    arm: int
    random: Random


class Choice(Struct, gc=False):
    action: Action
    packed: Piece
    """The action as a row holds it."""
    probability: float
    version: int = 0
    rollout: int = 0
    exploration: float = 0.0
    arm: int = BASELINE


def choose_one(serving: Serving, level: float, one: Asked) -> Choice:
    if not (policy := _policy_for(serving, one)):
        return _by_baseline(serving, level, one)
    allowed = _allowed(one.mask, policy.spaces)
    best = policy.best(one.sight.packed, allowed)
    return _from_greedy(serving, policy, level, one, best, None if allowed is None else allowed[0])


def choose(serving: Serving, level: float, asked: list[Asked]) -> list[Choice]:
    if len(asked) == 1:
        return [choose_one(serving, level, asked[0])]
    if serving.policy and not (serving.canary or serving.baseline):
        return _by_policy(serving, serving.policy, level, asked)
    places: dict[Policy | None, list[int]] = {}
    for place, one in enumerate(asked):
        places.setdefault(_policy_for(serving, one), []).append(place)
    choices: dict[int, Choice] = {}
    for policy, group in places.items():
        if policy:
            choices.update(zip(group, _by_policy(serving, policy, level, [asked[n] for n in group]), strict=True))
        else:
            choices.update((place, _by_baseline(serving, level, asked[place])) for place in group)
    return [choices[place] for place in range(len(asked))]


def _policy_for(serving: Serving, one: Asked) -> Policy | None:
    if not one.sight.sound:
        return None
    return serving.canary.policy if one.arm == CANDIDATE and serving.canary else serving.policy


def _by_policy(serving: Serving, policy: Policy, level: float, asked: list[Asked]) -> list[Choice]:
    allowed = _allowed(b"".join([one.mask for one in asked]), policy.spaces)
    greedy = policy.listed(policy.greedy(b"".join([one.sight.packed for one in asked]), allowed))
    masks = [None] * len(asked) if allowed is None else allowed
    return [_from_greedy(serving, policy, level, *row) for row in zip(asked, greedy, masks, strict=True)]


def _from_greedy(
    serving: Serving, policy: Policy, level: float, one: Asked, best: Any, mask: NDArray[np.bool_] | None
) -> Choice:
    space = policy.spaces.action
    if (0 <= best < space.n and (mask is None or mask[best])) if space.n else policy.within_bounds(best):
        action, packed, chance = _explore(best, space, mask, level, one.random)
        return Choice(action, packed, chance, policy.version, serving.rollout, level, one.arm)
    if serving.baseline:
        return _by_baseline(serving, level, one)
    expected = f"from 0 to {space.n - 1} that the mask allows" if space.n else f"in {space}"
    raise HeadraceError(f"version {policy.version} chose {best}, not an action {expected}")


def _by_baseline(serving: Serving, level: float, one: Asked) -> Choice:
    """Nothing explores while a sensor has failed. A canary's arms keep their names, whatever acts in them."""
    serving.require_actor()
    assert serving.baseline
    arm = BASELINE if one.arm == LIVE else one.arm
    if not serving.packer or isinstance(one.mask, Later):
        action = serving.baseline.act(one.sight.given, one.mask.value)
        return Choice(action, serving.packing.action("baseline", action), math.nan)
    space, level = serving.packer.spaces.action, level if one.sight.sound else 0.0
    mask = None if (allowed := _allowed(one.mask, serving.packer.spaces)) is None else allowed[0]
    try:
        packed = serving.packer.action("action", serving.baseline.act(one.sight.given, mask))
    except InputError as error:
        raise HeadraceError(f"the baseline gave a wrong {error}") from None
    best: Any = int.from_bytes(packed, "little") if space.n else np.frombuffer(packed, space.dtype).tolist()
    if mask is not None and not mask[best]:
        raise HeadraceError(f"the baseline chose {best}, which the mask rules out; give it a parameter named `mask`")
    return Choice(*_explore(best, space, mask, level, one.random), 0, serving.rollout, level, arm)


def _allowed(masks: bytes, spaces: Spaces) -> NDArray[np.bool_] | None:
    if not masks.strip(b"\0"):
        return None
    return unpack_masks(np.frombuffer(masks, np.uint8).reshape(-1, mask_bytes(spaces)), spaces.action.n)


def _explore(
    best: Any, space: Space, mask: NDArray[np.bool_] | None, level: float, random: Random
) -> tuple[Action, bytes, float]:
    if space.n:
        options = range(space.n) if mask is None else mask.nonzero()[0].tolist()
        number, chance = epsilon_greedy(best, options, level, random)
        return number, number.to_bytes(4, "little"), chance
    values, density = bounded_noise(best, space, level, random)
    action = np.array(values, space.dtype).reshape(space.shape)
    return action, action.tobytes(), density
