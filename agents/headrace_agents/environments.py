"""Makes Gymnasium environments, and reads their spaces."""

from contextlib import closing
from functools import cache
from typing import Any, TypeAlias

import gymnasium
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.vector import VectorEnv

from headrace_schemas.errors import HeadraceError
from headrace_schemas.spaces import Space, Spaces

Environments: TypeAlias = VectorEnv[Any, Any, Any]


def make_environments(env_id: str, count: int) -> Environments:
    try:
        return gymnasium.make_vec(env_id, count, vectorization_mode="sync")
    except (gymnasium.error.Error, ImportError, ValueError) as error:
        raise HeadraceError(f"cannot make environment {env_id!r}: {error}") from error


@cache
def spaces_of(env_id: str) -> Spaces:
    with closing(make_environments(env_id, 1)) as environments:
        observation, action = environments.single_observation_space, environments.single_action_space
    try:
        return from_gymnasium(observation, action)
    except HeadraceError as error:
        raise HeadraceError(f"{env_id}: {error}") from None


def from_gymnasium(observation: gymnasium.Space[Any], action: gymnasium.Space[Any]) -> Spaces:
    parts = observation.items() if isinstance(observation, Dict) else [(None, observation)]
    if isinstance(action, Box):
        low, high = (tuple(map(float, bounds.ravel())) for bounds in (action.low, action.high))
        acted = Space("box", str(action.dtype), action.shape, low=low, high=high)
    elif isinstance(action, Discrete) and action.start == 0:
        acted = Space.discrete(int(action.n))
    else:
        raise HeadraceError(f"action: {action} is not supported; use a Box, or a Discrete that starts at 0")
    return Spaces.checked([_observed(space, key) for key, space in parts], acted)


def _observed(space: gymnasium.Space[Any], key: str | None) -> Space:
    if not isinstance(key, str | None):
        raise HeadraceError(f"observation: expected text for a Dict's keys, got {key!r}")
    if isinstance(space, Box):
        return Space("box", str(space.dtype), space.shape, key=key)
    if isinstance(space, MultiBinary):
        return Space("multi_binary", "int8", space.shape, key=key)
    if isinstance(space, Discrete) and space.start == 0:
        return Space.discrete(int(space.n), key)
    raise HeadraceError(
        f"observation{'' if key is None else [key]}: {space} is not supported; use a Box, a MultiBinary, "
        "a Discrete that starts at 0, or one Dict of those"
    )


def observation_in(observations: Any, slot: int) -> Any:
    """One environment's, from those of a vector."""
    if isinstance(observations, dict):
        return {key: values[slot] for key, values in observations.items()}
    return observations[slot]


def mask_in(info: dict[str, Any], slot: int) -> Any:
    """Environments give masks as `info["action_mask"]`."""
    return info["action_mask"][slot] if "action_mask" in info and info["_action_mask"][slot] else None


def reward_threshold(env_id: str) -> float | None:
    """The mean return at which the environment's authors call it solved."""
    with closing(make_environments(env_id, 1)) as environments:
        return environments.spec.reward_threshold if environments.spec else None
