"""The test that `headrace demo` gives its versions, for peers. It imports nothing of Headrace."""

import time

import gymnasium
import numpy as np

TEST_EVERY_STEPS, SCREENING_EPISODES, TEST_EPISODES = 1000, 3, 20
FRESH_EPISODES, FRESH_SEED = 100, 10**6


def environments_of(env, count):
    return gymnasium.make_vec(env, count, vectorization_mode="sync")


def episode_returns(policy, environments, seed):
    seen, _ = environments.reset(seed=seed)
    returns, running = np.zeros(environments.num_envs), np.ones(environments.num_envs, bool)
    while running.any():
        seen, rewards, terminated, truncated, _ = environments.step(policy(seen))
        returns += rewards * running
        running &= ~(terminated | truncated)
    return returns


class Race:
    """One run to a target. Its clock starts with `start`, and stands still while `policy` is tested."""

    def __init__(self, policy, env, target, seed, cap):
        self._policy, self._env, self._target, self._cap = policy, env, target, cap
        self._screening, self._full = environments_of(env, SCREENING_EPISODES), environments_of(env, TEST_EPISODES)
        self._seeds = np.random.default_rng(seed)
        self._steps = self._tested_steps = 0
        self._reached = False

    def start(self):
        self._zero = time.perf_counter()

    def goes_on(self, steps):
        self._steps, self._seconds = steps, time.perf_counter() - self._zero
        if self._seconds > self._cap:
            return False
        if steps >= self._tested_steps + TEST_EVERY_STEPS:
            self._tested_steps, self._reached = steps, self._passes()
            self._zero = time.perf_counter() - self._seconds
        return not self._reached

    def _passes(self):
        def returns(environments):
            return episode_returns(self._policy, environments, int(self._seeds.integers(2**31)))

        return returns(self._screening).max() >= self._target and returns(self._full).mean() >= self._target

    def result(self):
        if not self._reached:
            return {"value": None, "steps": self._steps}
        fresh = episode_returns(self._policy, environments_of(self._env, FRESH_EPISODES), FRESH_SEED)
        return {"value": self._seconds, "steps": self._steps, "fresh_return": fresh.mean()}
