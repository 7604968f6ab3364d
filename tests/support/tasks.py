"""Small Gymnasium tasks. As settings name them: `env = "tests.support.tasks:Catch-v0"`."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TransformObservation, TransformReward


class Catch(gymnasium.Env):
    """A paddle must be under a falling ball, seen only as a noisy 24×24 colour picture. It pays 1 or −1."""

    observation_space, action_space = Box(0, 255, (24, 24, 3), np.uint8), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._row, (self._ball, self._paddle) = 0, self.np_random.integers(8, size=2)
        return self._picture(), {}

    def step(self, action):
        self._row, self._paddle = self._row + 1, np.clip(self._paddle + action - 1, 0, 7)
        landed = self._row == 7
        return self._picture(), landed * (1.0 if self._ball == self._paddle else -1.0), landed, False, {}

    def _picture(self):
        cells = np.zeros((8, 8, 3), np.uint8)
        cells[self._row, self._ball, 0] = cells[7, self._paddle, 2] = 200
        return cells.repeat(3, 0).repeat(3, 1) + self.np_random.integers(40, size=(24, 24, 3), dtype=np.uint8)


def in_raw_units(env_id, reward_factor):
    """Values in the thousands beside ones near 0.001, none of them around 0."""
    env = gymnasium.make(env_id)
    shape = env.observation_space.shape
    factor, offset = np.resize([2000, 0.001], shape), np.resize([9000, 0.002], shape)
    env = TransformObservation(env, lambda seen: np.float32(seen * factor + offset), Box(-np.inf, np.inf, shape))
    return TransformReward(env, lambda reward: reward * reward_factor)


gymnasium.register("Catch-v0", Catch, reward_threshold=0.9)
gymnasium.register("RawCartPole-v0", lambda: in_raw_units("CartPole-v1", 1e6), reward_threshold=475e6)
gymnasium.register("RawPendulum-v0", lambda: in_raw_units("Pendulum-v1", 1e-3), reward_threshold=-0.2)


class Doors(gymnasium.Env):
    """As in `doors.py`, for ten steps."""

    observation_space, action_space = gymnasium.spaces.Box(-9, 9, (4,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._seen = self.np_random.standard_normal(4, np.float32)
        return self._seen, {}

    def step(self, action):
        reward = float(action == (self._seen[0] > 0))
        return self.reset()[0], reward, False, False, {}


gymnasium.register("Doors-v0", Doors, max_episode_steps=10)


class Broken(Doors):
    def step(self, action):
        raise RuntimeError("the simulator has crashed")


gymnasium.register("Broken-v0", Broken)
