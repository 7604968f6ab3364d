"""Steps Gymnasium environments with an agent."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from headrace_agents.agent import Agent
from headrace_agents.environments import Environments


class Simulation:
    """Gives each episode its true last observation, in any of Gymnasium's autoreset modes."""

    def __init__(self, agent: Agent, environments: Environments, seed: int | None = None) -> None:
        self._agent, self._environments = agent, environments
        # Some Gymnasium releases share `metadata` between all vector environments of one class.
        declared = environments.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(environments.unwrapped, "autoreset_mode", declared))
        observations, _ = environments.reset(seed=seed)
        self._episodes = [agent.episode(observation) for observation in observations]

    def step(self) -> int:
        """Step every environment once, and return how many steps that recorded."""
        # In next-step mode an environment spends the step after an episode's end on its reset.
        running = [slot for slot, episode in enumerate(self._episodes) if not episode.done]
        actions = np.zeros(len(self._episodes), np.int64)
        actions[running] = self._agent.act([self._episodes[slot] for slot in running])
        observations, rewards, terminated, truncated, info = self._environments.step(actions)
        outcomes = zip(self._episodes, rewards.tolist(), terminated.tolist(), truncated.tolist(), strict=True)
        for slot, (episode, reward, *ended) in enumerate(outcomes):
            if episode.done:
                self._start(slot, observations)
            elif any(ended) and self._mode == AutoresetMode.SAME_STEP:
                episode.observe(info["final_obs"][slot], reward, *ended)
                self._start(slot, observations)
            else:
                episode.observe(observations[slot], reward, *ended)
        if self._mode == AutoresetMode.DISABLED and (finished := terminated | truncated).any():
            observations, _ = self._environments.reset(options={"reset_mask": finished})
            for slot in np.flatnonzero(finished).tolist():
                self._start(slot, observations)
        return len(running)

    def _start(self, slot: int, observations: Any) -> None:
        self._episodes[slot] = self._agent.episode(observations[slot])
