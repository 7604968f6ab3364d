"""Makes Gymnasium environments, and reads their spaces."""

from contextlib import closing
from typing import Any, TypeAlias

import gymnasium
from gymnasium.vector import VectorEnv

from headrace_schemas.errors import HeadraceError
from headrace_schemas.spaces import Spaces

Environments: TypeAlias = VectorEnv[Any, Any, Any]


def make_environments(env_id: str, count: int) -> Environments:
    try:
        return gymnasium.make_vec(env_id, count, vectorization_mode="sync")
    except (gymnasium.error.Error, ImportError) as error:
        raise HeadraceError(f"cannot make environment {env_id!r}: {error}") from error


def spaces_of(env_id: str) -> Spaces:
    with closing(make_environments(env_id, 1)) as environments:
        observation, action = environments.single_observation_space, environments.single_action_space
    if not isinstance(observation, gymnasium.spaces.Box):
        raise HeadraceError(f"{env_id} observes {observation}; this release takes only Box observations")
    if not isinstance(action, gymnasium.spaces.Discrete) or action.start != 0:
        raise HeadraceError(f"{env_id} acts in {action}; this release takes only Discrete actions from 0")
    return Spaces.of(observation.shape, int(action.n))


def reward_threshold(env_id: str) -> float | None:
    """The mean return at which the environment's authors call it solved."""
    with closing(make_environments(env_id, 1)) as environments:
        return environments.spec.reward_threshold if environments.spec else None
