"""One episode as an agent sees it: act, then say what came of it."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, SupportsFloat

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from headrace_agents import checks
from headrace_agents.checks import InputError
from headrace_agents.choosing import Action, Asked, Choice, choose, choose_one
from headrace_agents.connection import Connection, Parts
from headrace_agents.deferred import Pending, Piece, packed_now
from headrace_agents.packing import Observation
from headrace_agents.serving import Serving, Sight
from headrace_schemas.arms import draw_arm
from headrace_schemas.records import now_micros
from headrace_schemas.steps import BASELINE, LIVE, allows, opaque, pack_masks, pack_scalars, step_dtype

MAX_OPEN_EPISODES = 1_000_000


class Episode:
    """Made by `Agent.episode`. Use each from one thread at a time; one that is dropped counts as truncated."""

    def __init__(self, connection: Connection, observation: Observation) -> None:
        self._connection = connection
        self.id = int.from_bytes(os.urandom(8)) >> 1
        serving = (connection.parts or connection.revive()).serving
        self._sight, self._mask = serving.see(observation), serving.packing.no_mask
        self._early = serving.packer is None
        # A loop's spaces never change. With a baseline, an observation is more than its bytes.
        self._packer = None if serving.baseline else serving.packer
        self._choice: Choice | None = None
        self._version, self._segment, self._candidate, self._arm = serving.version, -1, 0, LIVE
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
        """Choose an action for the current observation, with the live policy or a canary's. Never touches the network.

        `mask` has a flag for each discrete action, true if it is allowed.
        """
        if self.done or self._choice is not None:
            self._require_ready()
        parts, serving = self._parts()
        asked = self._ask(parts, serving, "mask", mask)
        return self._take(choose_one(serving, serving.exploration, asked), asked)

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
        parts, serving = self._parts()
        taken = self._choice.packed if applied is None else serving.packing.action("applied", applied)
        self._add(
            parts, serving, self._choice, taken, self._mask, observation, reward, terminated, truncated, next_mask
        )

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
        if self.done:
            self._require_open()
        if (
            applied is mask is next_mask is None
            and probability is None
            and self._choice is None
            and type(terminated) is type(truncated) is bool
            and (known := self._packer)
            and self._mask is known.no_mask
            and (parts := self._connection.parts)
        ):
            # A step with nothing special about it, at about two thirds of the cost of the way below.
            chosen, seen, paid = known.action("action", action), known.observation(observation), checks.reward(reward)
            now, sight, no_mask = now_micros(), self._sight, self._mask
            scalars = pack_scalars(self.id, self.steps, now, 0, 0, paid, math.nan, 0.0, BASELINE, terminated, truncated)
            parts.sender.add(b"".join((scalars, chosen, chosen, no_mask, no_mask, sight.packed, seen)))
            sight.packed = seen
            self._advance(1, sight, no_mask, terminated or truncated)
            return
        parts, serving = self._parts()
        packer = serving.packing
        chosen = packer.action("action", action)
        allowed = self._mask if mask is None else packer.mask("mask", mask)
        if serving.packer and any(allowed) and not allows(allowed, int.from_bytes(chosen, "little")):
            raise checks.refuse("action", "one that the mask allows", action)
        choice = Choice(action, chosen, checks.probability(probability, isinstance(allowed, bytes) and bool(allowed)))
        if self._choice:  # What came of overruling a version counts for or against it in a canary.
            choice = replace(choice, rollout=self._choice.rollout, arm=self._choice.arm)
        taken = chosen if applied is None else packer.action("applied", applied)
        self._add(parts, serving, choice, taken, allowed, observation, reward, terminated, truncated, next_mask)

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
        parts, serving = self._parts()
        packer, count = serving.require_packer(), checks.length("actions", actions)
        steps = np.zeros(count, step_dtype(packer.spaces))
        steps["action"] = steps["applied"] = packer.actions(actions, count)
        seen = self._sight.packed + packer.observations(observations, count)
        items = np.frombuffer(seen, f"V{len(self._sight.packed)}")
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
        parts.sender.add(steps.view(np.uint8).data)
        last = Sight(items[-1].tobytes(), True, packer.unpack(items[-1].tobytes()) if serving.baseline else None)
        self._advance(count, last, following, terminated or truncated)

    def _parts(self) -> tuple[Parts, Serving]:
        parts = self._connection.parts or self._connection.revive()
        serving = parts.serving
        if self._early:
            self._catch_up(serving)
        return parts, serving

    def _catch_up(self, serving: Serving) -> None:
        """An episode that began before the spaces were known packs what it holds once they are."""
        if self._early and (packer := serving.packer):
            self._sight, self._mask = serving.see(self._sight.given), packed_now(self._mask, packer)
            self._choice = self._choice and replace(self._choice, packed=packed_now(self._choice.packed, packer))
            self._early = False

    def _ask(self, parts: Parts, serving: Serving, field: str, mask: object) -> Asked:
        """The arm is drawn at a segment's first `act`, and lasts for as long as its candidate does."""
        allowed, canary = self._mask if mask is None else serving.packing.mask(field, mask), serving.canary
        segment, drawn = self.steps // serving.segment_steps, self._segment
        self._segment = segment
        if canary is None:
            return Asked(self._sight, allowed, LIVE, parts.exploration)
        if segment != drawn:
            self._candidate = canary.policy.version
            self._arm = draw_arm(self._candidate, canary.share, self.id, segment)
        arm = self._arm if self._candidate == canary.policy.version else LIVE
        return Asked(self._sight, allowed, arm, parts.exploration)

    def _take(self, choice: Choice, asked: Asked) -> Action:
        self._choice, self._mask, self._version = choice, asked.mask, choice.version
        return choice.action

    def _add(
        self,
        parts: Parts,
        serving: Serving,
        choice: Choice,
        applied: Piece,
        mask: Piece,
        observation: object,
        reward: object,
        terminated: object,
        truncated: object,
        next_mask: Any,
    ) -> None:
        following = serving.see(observation)
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated, truncated = checks.flag("terminated", terminated), checks.flag("truncated", truncated)
        next_mask = serving.packing.mask("next_mask", next_mask, terminated or truncated)
        scalars = pack_scalars(
            self.id,
            self.steps,
            now_micros(),
            choice.version,
            choice.rollout,
            checks.reward(reward),
            choice.probability,
            choice.exploration,
            choice.arm,
            terminated,
            truncated,
        )
        pieces = [scalars, choice.packed, applied, mask, next_mask, self._sight.packed, following.packed]
        parts.sender.defer(Pending(pieces)) if self._early else parts.sender.add(b"".join(pieces))
        self._advance(1, following, next_mask, terminated or truncated)

    def _advance(self, count: int, sight: Sight, mask: Piece, done: bool) -> None:
        self._sight, self._mask, self._choice, self.done = sight, mask, None, done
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
    parts = connection.parts or connection.revive()
    serving, asked = parts.serving, []
    for episode, mask in zip(episodes, [None] * len(episodes) if masks is None else masks, strict=True):
        episode._catch_up(serving)
        asked.append(episode._ask(parts, serving, "masks", mask))
    # An episode that has chosen cannot act again, so none takes its choice until all have one.
    return list(map(Episode._take, episodes, choose(serving, serving.exploration, asked), asked))
