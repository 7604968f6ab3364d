"""From observations to actions: one inference for each policy, or the baseline; then exploration."""

import math
from random import Random
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace_agents.checks import InputError
from headrace_agents.deferred import Later, Piece
from headrace_agents.exploration import bounded_noise, epsilon_greedy
from headrace_agents.policy import Policy
from headrace_agents.serving import Serving, Sight
from headrace_schemas.errors import HeadraceError
from headrace_schemas.spaces import Space
from headrace_schemas.steps import BASELINE, CANDIDATE, LIVE, unpack_masks

# An int, or an array for a Box. Which one is known only at run time, and a union would need a cast at every use.
Action: TypeAlias = Any


class Asked(Struct, gc=False):
    sight: Sight
    mask: Piece
    arm: int
    random: Random


class Choice(NamedTuple):
    action: Action
    packed: Piece
    """The action as a row holds it."""
    probability: float
    version: int = 0
    rollout: int = 0
    exploration: float = 0.0
    arm: int = BASELINE


def choose(serving: Serving, level: float, asked: list[Asked]) -> list[Choice]:
    if serving.policy and not (serving.canary or serving.baseline):
        return _by_policy(serving, serving.policy, level, asked)
    serving.require_actor()
    places: dict[Policy | None, list[int]] = {}
    for place, one in enumerate(asked):
        policy = serving.canary.policy if serving.canary and one.arm == CANDIDATE else serving.policy
        places.setdefault(policy if one.sight.sound else None, []).append(place)
    choices: dict[int, Choice] = {}
    for policy, group in places.items():
        if policy:
            choices.update(zip(group, _by_policy(serving, policy, level, [asked[n] for n in group]), strict=True))
        else:
            choices.update((place, _by_baseline(serving, level, asked[place])) for place in group)
    return [choices[place] for place in range(len(asked))]


def _by_policy(serving: Serving, policy: Policy, level: float, asked: list[Asked]) -> list[Choice]:
    space, choices = policy.spaces.action, []
    allowed = _allowed(b"".join([one.mask for one in asked]), space)
    greedy = policy.greedy(b"".join([one.sight.packed for one in asked]), allowed)
    for place, best in enumerate((greedy if space.n else greedy.reshape(len(greedy), -1)).tolist()):
        one, mask = asked[place], None if allowed is None else allowed[place]
        if (0 <= best < space.n and (mask is None or mask[best])) if space.n else policy.within_bounds(best):
            explored = _explore(best, space, mask, level, one.random)
            choices.append(Choice(*explored, policy.version, serving.rollout, level, one.arm))
        elif serving.baseline:
            choices.append(_by_baseline(serving, level, one))
        else:
            expected = f"from 0 to {space.n - 1} that the mask allows" if space.n else f"in {space}"
            raise HeadraceError(f"version {policy.version} chose {best}, not an action {expected}")
    return choices


def _by_baseline(serving: Serving, level: float, one: Asked) -> Choice:
    """Nothing explores while a sensor has failed. A canary's arms keep their names, whatever acts in them."""
    assert serving.baseline
    arm = BASELINE if one.arm == LIVE else one.arm
    if not serving.packer or isinstance(one.mask, Later):
        action = serving.baseline.act(one.sight.given, one.mask.value)
        return Choice(action, serving.packing.action("baseline", action), math.nan)
    space, level = serving.packer.spaces.action, level if one.sight.sound else 0.0
    mask = None if (allowed := _allowed(one.mask, space)) is None else allowed[0]
    try:
        packed = serving.packer.action("action", serving.baseline.act(one.sight.given, mask))
    except InputError as error:
        raise HeadraceError(f"the baseline gave a wrong {error}") from None
    best: Any = int.from_bytes(packed, "little") if space.n else np.frombuffer(packed, space.dtype).tolist()
    if mask is not None and not mask[best]:
        raise HeadraceError(f"the baseline chose {best}, which the mask rules out; give it a parameter named `mask`")
    return Choice(*_explore(best, space, mask, level, one.random), 0, serving.rollout, level, arm)


def _allowed(masks: bytes, space: Space) -> NDArray[np.bool_] | None:
    if not masks.strip(b"\0"):
        return None
    return unpack_masks(np.frombuffer(masks, np.uint8).reshape(-1, -(-space.n // 8)), space.n)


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
