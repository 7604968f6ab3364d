"""Steps Gymnasium environments with an agent."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from headrace_agents.agent import Agent
from headrace_agents.environments import Environments, mask_in, observation_in
from headrace_schemas.actions import bounds_of


class Simulation:
    """Gives each episode its true last observation, in any of Gymnasium's autoreset modes."""

    def __init__(self, agent: Agent, environments: Environments, seed: int | None = None) -> None:
        self._agent, self._environments = agent, environments
        # Some Gymnasium releases share `metadata` between all vector environments of one class.
        declared = environments.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(environments.unwrapped, "autoreset_mode", declared))
        observations, info = environments.reset(seed=seed)
        slots, action = range(environments.num_envs), agent.spaces.action
        self._episodes = [agent.episode(observation_in(observations, slot)) for slot in slots]
        self._masks = [mask_in(info, slot) for slot in slots]
        self._ignored = 0 if agent.spaces.discrete else bounds_of(action).inner_low

    def step(self) -> int:
        """Step every environment once, and return how many steps that recorded."""
        # In next-step mode an environment spends the step after an episode's end on its reset.
        running = [slot for slot, episode in enumerate(self._episodes) if not episode.done]
        masks = [self._masks[slot] for slot in running]
        chosen = iter(self._agent.act([self._episodes[slot] for slot in running], masks))
        actions = np.array([self._ignored if episode.done else next(chosen) for episode in self._episodes])
        observations, rewards, terminated, truncated, info = self._environments.step(actions)
        outcomes = zip(self._episodes, rewards.tolist(), terminated.tolist(), truncated.tolist(), strict=True)
        for slot, (episode, reward, *ended) in enumerate(outcomes):
            if episode.done:
                self._start(slot, observations, info)
            elif any(ended) and self._mode == AutoresetMode.SAME_STEP:
                episode.observe(info["final_obs"][slot], reward, *ended, next_mask=mask_in(info["final_info"], slot))
                self._start(slot, observations, info)
            else:
                episode.observe(observation_in(observations, slot), reward, *ended, next_mask=mask_in(info, slot))
                self._masks[slot] = None
        if self._mode == AutoresetMode.DISABLED and (finished := terminated | truncated).any():
            observations, info = self._environments.reset(options={"reset_mask": finished})
            for slot in np.flatnonzero(finished).tolist():
                self._start(slot, observations, info)
        return len(running)

    def _start(self, slot: int, observations: Any, info: dict[str, Any]) -> None:
        self._episodes[slot] = self._agent.episode(observation_in(observations, slot))
        self._masks[slot] = mask_in(info, slot)
