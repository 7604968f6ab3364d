"""One episode as an agent sees it: act, then say what came of it."""

import os
from typing import NamedTuple, SupportsFloat, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from headrace_agents import checks
from headrace_agents.checks import InputError
from headrace_agents.connection import Connection, Parts
from headrace_agents.exploration import epsilon_greedy
from headrace_agents.serving import Serving
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import now_micros
from headrace_schemas.spaces import Spaces
from headrace_schemas.steps import BASELINE, LIVE, opaque, pack_scalars, step_dtype

MAX_OPEN_EPISODES = 1_000_000


class _Choice(NamedTuple):
    action: int
    probability: float
    version: int = 0
    rollout: int = 0
    exploration: float = 0.0
    arm: int = BASELINE


class Episode:
    """Made by `Agent.episode`. Use each from one thread at a time; one that is dropped counts as truncated."""

    def __init__(self, connection: Connection, spaces: Spaces, observation: ArrayLike) -> None:
        self._connection, self._spaces = connection, spaces
        self.id = int.from_bytes(os.urandom(8)) >> 1
        self._shape, self._choices = spaces.observation_shape, spaces.action.n
        self._observation = checks.observation(observation, self._shape)
        self._choice: _Choice | None = None
        self._version = (connection.parts or connection.revive()).follower.serving.policy.version
        self.steps = 0
        self.done = False
        if len(connection.open_episodes) >= MAX_OPEN_EPISODES:
            raise InputError(
                f"episode: expected at most {MAX_OPEN_EPISODES:,} open at once, got one more; "
                "end some, or drop the references to them"
            )
        connection.open_episodes.add(self.id)

    def __del__(self) -> None:
        self._connection.open_episodes.discard(self.id)

    @property
    def version(self) -> int:
        """The policy version that chose the last action; before the first, the live one."""
        return self._version

    @property
    def probability(self) -> float | None:
        """Between `act` and `observe`, the chance that the action had of being chosen."""
        return self._choice.probability if self._choice else None

    def act(self) -> int:
        """Choose an action for the current observation, with the newest policy. Never touches the network."""
        self._require_ready()
        parts = self._connection.parts or self._connection.revive()
        serving = parts.follower.serving
        greedy = serving.policy.greedy(self._observation).item()
        self._require_action(serving, greedy)
        return self._choose(parts, serving, greedy)

    def observe(
        self,
        observation: ArrayLike,
        reward: SupportsFloat,
        terminated: bool = False,
        truncated: bool = False,
        *,
        applied: SupportsIndex | None = None,
    ) -> None:
        """Report what the last `act` led to. `applied` is the action really taken, if it was overridden."""
        if self._choice is None:
            self._require_open()
            raise InputError("observe: expected act() first; use record() for an action chosen elsewhere")
        taken = self._choice.action if applied is None else checks.action("applied", applied, self._choices)
        self._add(self._choice, taken, observation, reward, terminated, truncated)

    def record(
        self,
        action: SupportsIndex,
        observation: ArrayLike,
        reward: SupportsFloat,
        terminated: bool = False,
        truncated: bool = False,
        probability: SupportsFloat | None = None,
    ) -> None:
        """Report a step whose action something else chose. It replaces an `act` that was not followed."""
        self._require_open()
        taken = checks.action("action", action, self._choices)
        choice = _Choice(taken, checks.probability(probability))
        self._add(choice, taken, observation, reward, terminated, truncated)

    def record_many(
        self,
        actions: ArrayLike,
        observations: ArrayLike,
        rewards: ArrayLike,
        terminated: bool = False,
        truncated: bool = False,
        probabilities: ArrayLike | None = None,
    ) -> None:
        """`record` for consecutive steps at once. `terminated` and `truncated` describe the last."""
        self._require_open()
        count = checks.length("actions", actions)
        steps = np.zeros(count, step_dtype(self._spaces))
        steps["action"] = steps["applied"] = checks.actions(actions, count, self._choices)
        seen = self._observation + checks.observation(observations, (count, *self._shape), "observations")
        items = np.frombuffer(seen, f"V{len(self._observation)}")
        opaque(steps, "observation")[:], opaque(steps, "next_observation")[:] = items[:-1], items[1:]
        steps["reward"] = checks.finite_array("rewards", rewards, (count,))
        steps["probability"] = checks.probabilities(probabilities, count)
        steps["terminated"][-1] = terminated = checks.flag("terminated", terminated)
        steps["truncated"][-1] = truncated = checks.flag("truncated", truncated)
        steps["episode"], steps["event_time"], steps["arm"] = self.id, now_micros(), BASELINE
        steps["index"] = np.arange(self.steps, self.steps + count)
        self._send(steps.tobytes(), count, items[-1].tobytes(), terminated or truncated)

    def _choose(self, parts: Parts, serving: Serving, greedy: int) -> int:
        action, probability = epsilon_greedy(greedy, self._choices, serving.exploration, parts.exploration)
        self._version = serving.policy.version
        self._choice = _Choice(action, probability, self._version, serving.rollout, serving.exploration, LIVE)
        return action

    def _add(
        self,
        choice: _Choice,
        applied: int,
        observation: object,
        reward: object,
        terminated: object,
        truncated: object,
    ) -> None:
        following = checks.observation(observation, self._shape)
        terminated, truncated = checks.flag("terminated", terminated), checks.flag("truncated", truncated)
        action, probability, version, rollout, exploration, arm = choice
        scalars = pack_scalars(
            self.id,
            self.steps,
            now_micros(),
            version,
            rollout,
            checks.reward(reward),
            action,
            applied,
            probability,
            exploration,
            arm,
            terminated,
            truncated,
        )
        self._send(scalars + self._observation + following, 1, following, terminated or truncated)

    def _send(self, rows: bytes, count: int, observation: bytes, done: bool) -> None:
        (self._connection.parts or self._connection.revive()).sender.add(rows)
        self._observation, self._choice, self.done = observation, None, done
        self.steps += count
        if done:
            self._connection.open_episodes.discard(self.id)

    def _require_action(self, serving: Serving, greedy: int) -> None:
        if not 0 <= greedy < self._choices:
            raise HeadraceError(
                f"version {serving.policy.version} chose {greedy}, not an action from 0 to {self._choices - 1}"
            )

    def _require_open(self) -> None:
        if self.done:
            raise InputError("episode: expected an open one, but it has ended; start another with episode()")

    def _require_ready(self) -> None:
        self._require_open()
        if self._choice is not None:
            raise InputError("act: expected observe() or record() after the last act()")


def act_together(connection: Connection, episodes: list[Episode]) -> list[int]:
    for episode in episodes:
        if not isinstance(episode, Episode) or episode._connection is not connection:
            raise checks.refuse("episodes", "episodes of this agent", episode)
        episode._require_ready()
    if len(set(episodes)) < len(episodes):
        raise InputError("episodes: expected each episode once, got one of them twice")
    if not episodes:
        return []
    parts = connection.parts or connection.revive()
    serving = parts.follower.serving
    greedy = serving.policy.greedy(b"".join([episode._observation for episode in episodes])).tolist()
    # An episode that has chosen cannot act again, so none may choose unless all can.
    for best in (min(greedy), max(greedy)):
        episodes[0]._require_action(serving, best)
    return [episode._choose(parts, serving, best) for episode, best in zip(episodes, greedy, strict=True)]
