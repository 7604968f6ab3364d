"""Stable-Baselines3's side of the comparison."""

import os
import time

import gymnasium
import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks.measuring import rate

# RL Zoo's tuned DQN settings for CartPole-v1.
_ZOO = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "gamma": 0.99,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}
_ZOO_STEPS = 50_000


class _StopAtTarget(BaseCallback):
    """Tests 20 greedy episodes every 1,000 steps, with the clock stopped."""

    def __init__(self, seed):
        super().__init__()
        self._environments, self._seeds = gymnasium.make_vec("CartPole-v1", 20), np.random.default_rng(seed)
        self.testing_seconds, self.solved = 0.0, False

    def _on_step(self):
        if self.num_timesteps % 1000 == 0:
            started = time.perf_counter()
            observations, _ = self._environments.reset(seed=int(self._seeds.integers(2**31)))
            returns, running = np.zeros(20), np.ones(20, bool)
            while running.any():
                actions, _ = self.model.predict(observations, deterministic=True)
                observations, rewards, terminated, truncated, _ = self._environments.step(actions)
                returns, running = returns + rewards * running, running & ~(terminated | truncated)
            self.solved = bool(returns.mean() >= 475)
            self.testing_seconds += time.perf_counter() - started
        return not self.solved


def fastest_threads():
    """SB3 gets whichever suits its tuned network: one thread, or every core."""
    rates = {}
    for threads in {1, os.cpu_count()}:
        work = updates([256, 256], 64)
        torch.set_num_threads(threads)
        work()
        rates[threads] = rate(work, 2.0)
    return max(rates, key=rates.get)


def time_to_target(seed, threads):
    """A run that never gets there counts with the time of its whole budget."""
    torch.set_num_threads(threads)
    model, callback = DQN("MlpPolicy", "CartPole-v1", seed=seed, device="cpu", **_ZOO), _StopAtTarget(seed)
    started = time.perf_counter()
    model.learn(_ZOO_STEPS, callback)
    seconds = time.perf_counter() - started - callback.testing_seconds
    return {"solved": callback.solved, "seconds": seconds, "steps": model.num_timesteps}


def _filled(hidden, steps):
    model = DQN("MlpPolicy", "CartPole-v1", learning_starts=10**6, device="cpu", policy_kwargs={"net_arch": hidden})
    return model.learn(steps)


def updates(hidden, batch_size):
    model = _filled(hidden, 5000)

    def work():
        model.train(32, batch_size)
        return 32

    return work


def predict(hidden):
    model = _filled(hidden, 1)
    return lambda observation: model.predict(observation, deterministic=True)
