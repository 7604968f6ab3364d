"""One episode as an agent sees it: act, then say what came of it."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from headrace_agents import checks
from headrace_agents.checks import InputError
from headrace_agents.choosing import Action, Choice, choose
from headrace_agents.connection import Connection
from headrace_agents.packing import Observation, Packer
from headrace_schemas.records import now_micros
from headrace_schemas.steps import BASELINE, opaque, pack_masks, pack_scalars, step_dtype

MAX_OPEN_EPISODES = 1_000_000


class Episode:
    """Made by `Agent.episode`. Use each from one thread at a time; one that is dropped counts as truncated."""

    def __init__(self, connection: Connection, packer: Packer, observation: Observation) -> None:
        self._connection, self._packer = connection, packer
        self.id = int.from_bytes(os.urandom(8)) >> 1
        self._observation, self._mask = packer.observation(observation), packer.no_mask
        self._choice: Choice | None = None
        self._version = (connection.parts or connection.revive()).serving.policy.version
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
        return self._choice.probability if self._choice and not math.isnan(self._choice.probability) else None

    def act(self, mask: ArrayLike | None = None) -> Action:
        """Choose an action for the current observation, with the newest policy. Never touches the network.

        `mask` has a flag for each discrete action, true if it is allowed.
        """
        self._require_ready()
        allowed = self._mask if mask is None else self._packer.mask("mask", mask)
        parts = self._connection.parts or self._connection.revive()
        return self._take(choose(parts.serving, self._observation, allowed, [parts.exploration])[0], allowed)

    def observe(
        self,
        observation: Observation,
        reward: SupportsFloat,
        terminated: bool = False,
        truncated: bool = False,
        *,
        applied: ArrayLike | None = None,
        next_mask: ArrayLike | None = None,
    ) -> None:
        """Report what the last `act` led to. `applied` is the action really taken, if it was overridden.

        `next_mask` belongs to `observation`, and is the next step's mask unless that is given one.
        """
        if self._choice is None:
            self._require_open()
            raise InputError("observe: expected act() first; use record() for an action chosen elsewhere")
        taken = self._choice.packed if applied is None else self._packer.action("applied", applied)
        self._add(self._choice, taken + self._mask, observation, reward, terminated, truncated, next_mask)

    def record(
        self,
        action: ArrayLike,
        observation: Observation,
        reward: SupportsFloat,
        terminated: bool = False,
        truncated: bool = False,
        probability: SupportsFloat | None = None,
        *,
        applied: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        next_mask: ArrayLike | None = None,
    ) -> None:
        """Report a step whose action something else chose. It replaces an `act` that was not followed."""
        self._require_open()
        packer = self._packer
        chosen = packer.action("action", action)
        allowed = self._mask if mask is None else packer.mask("mask", mask)
        if allowed != packer.no_mask and not int.from_bytes(allowed, "little") >> int.from_bytes(chosen, "little") & 1:
            raise checks.refuse("action", "one that the mask allows", action)
        choice = Choice(action, chosen, checks.probability(probability, bool(allowed)))
        taken = chosen if applied is None else packer.action("applied", applied)
        self._add(choice, taken + allowed, observation, reward, terminated, truncated, next_mask)

    def record_many(
        self,
        actions: ArrayLike,
        observations: ArrayLike | Mapping[str, ArrayLike] | Sequence[Observation],
        rewards: ArrayLike,
        terminated: bool = False,
        truncated: bool = False,
        probabilities: ArrayLike | None = None,
        *,
        masks: ArrayLike | None = None,
        next_mask: ArrayLike | None = None,
    ) -> None:
        """`record` for consecutive steps at once. `terminated`, `truncated` and `next_mask` describe the last."""
        self._require_open()
        packer, count = self._packer, checks.length("actions", actions)
        steps = np.zeros(count, step_dtype(packer.spaces))
        steps["action"] = steps["applied"] = packer.actions(actions, count)
        seen = self._observation + packer.observations(observations, count)
        items = np.frombuffer(seen, f"V{len(self._observation)}")
        opaque(steps, "observation")[:], opaque(steps, "next_observation")[:] = items[:-1], items[1:]
        steps["reward"] = checks.rewards(rewards, count)
        steps["probability"] = checks.probabilities(probabilities, count, packer.spaces.discrete)
        steps["terminated"][-1] = terminated = checks.flag("terminated", terminated)
        steps["truncated"][-1] = truncated = checks.flag("truncated", truncated)
        if masks is not None:
            allowed = packer.allowed("masks", masks, (count,))
            valid = allowed[np.arange(count), steps["action"]]
            checks.require_all("actions", steps["action"], valid, "those that the masks allow")
            steps["mask"] = pack_masks(allowed)
        following = packer.mask("next_mask", next_mask, terminated or truncated)
        if next_mask is not None:
            steps["next_mask"][-1] = list(following)
        steps["episode"], steps["event_time"], steps["arm"] = self.id, now_micros(), BASELINE
        steps["index"] = np.arange(self.steps, self.steps + count)
        self._send(steps.tobytes(), count, items[-1].tobytes(), following, terminated or truncated)

    def _take(self, choice: Choice, mask: bytes) -> Action:
        self._choice, self._mask, self._version = choice, mask, choice.version
        return choice.action

    def _add(
        self,
        choice: Choice,
        applied_and_mask: bytes,
        observation: object,
        reward: object,
        terminated: object,
        truncated: object,
        next_mask: object,
    ) -> None:
        following = self._packer.observation(observation)
        terminated, truncated = checks.flag("terminated", terminated), checks.flag("truncated", truncated)
        mask = self._packer.mask("next_mask", next_mask, terminated or truncated)
        _, action, probability, version, rollout, exploration, arm = choice
        scalars = pack_scalars(
            self.id,
            self.steps,
            now_micros(),
            version,
            rollout,
            checks.reward(reward),
            probability,
            exploration,
            arm,
            terminated,
            truncated,
        )
        row = b"".join([scalars, action, applied_and_mask, mask, self._observation, following])
        self._send(row, 1, following, mask, terminated or truncated)

    def _send(self, rows: bytes, count: int, observation: bytes, mask: bytes, done: bool) -> None:
        (self._connection.parts or self._connection.revive()).sender.add(rows)
        self._observation, self._mask, self._choice, self.done = observation, mask, None, done
        self.steps += count
        if done:
            self._connection.open_episodes.discard(self.id)

    def _require_open(self) -> None:
        if self.done:
            raise InputError("episode: expected an open one, but it has ended; start another with episode()")

    def _require_ready(self) -> None:
        self._require_open()
        if self._choice is not None:
            raise InputError("act: expected observe() or record() after the last act()")


def act_together(connection: Connection, episodes: list[Episode], masks: Sequence[object] | None) -> list[Action]:
    for episode in episodes:
        if not isinstance(episode, Episode) or episode._connection is not connection:
            raise checks.refuse("episodes", "episodes of this agent", episode)
        episode._require_ready()
    if len(set(episodes)) < len(episodes):
        raise InputError("episodes: expected each episode once, got one of them twice")
    if not episodes:
        return []
    if masks is not None and checks.length("masks", masks) != len(episodes):
        raise InputError(f"masks: expected one for each of {len(episodes)} episodes, got {len(masks)}")
    allowed = [
        episode._mask if masks is None or masks[place] is None else episode._packer.mask("masks", masks[place])
        for place, episode in enumerate(episodes)
    ]
    parts = connection.parts or connection.revive()
    observations = b"".join([episode._observation for episode in episodes])
    # An episode that has chosen cannot act again, so none takes its choice until all have one.
    choices = choose(parts.serving, observations, b"".join(allowed), [parts.exploration] * len(episodes))
    return list(map(Episode._take, episodes, choices, allowed))
