"""One-step problems whose true values are known, with the logs of a policy that explores."""

from random import Random

import numpy as np

from headrace_agents.exploration import bounded_noise
from headrace_schemas.spaces import Space, Spaces
from headrace_schemas.steps import step_dtype

CHOICES = Spaces.of((2,), 3)
AMOUNTS = Spaces.checked([Space("box", "float32", (2,))], Space("box", "float32", (1,), low=(0.0,), high=(10.0,)))


class Rule:
    """Acts as a `Policy` does."""

    def __init__(self, spaces, choose):
        self.spaces, self.choose = spaces, choose

    def greedy(self, observations, allowed=None):
        return self.choose(np.frombuffer(observations, np.float32).reshape(-1, 2))


def by_threshold(threshold):
    return Rule(CHOICES, lambda seen: np.where(seen[:, 0] > threshold, 1, 2))


def chance(seen, actions):
    """Action 1 is best above 0, and action 2 below."""
    return 0.3 + 0.25 * np.tanh(2 * seen[:, 0]) * np.array([0, 1, -1])[actions]


class Choices:
    """The logs' threshold is 1."""

    def __init__(self, threshold, epsilon, noise="binary"):
        self.policy, self._epsilon, self._noise = by_threshold(threshold), epsilon, noise
        seen = np.random.default_rng(0).standard_normal((10**6, 2))
        self.truth = chance(seen, self.policy.choose(seen)).mean()

    def logs(self, random, count):
        steps = np.zeros(count, step_dtype(CHOICES))
        steps["observation"] = seen = random.standard_normal((count, 2))
        greedy = by_threshold(1).choose(seen)
        steps["action"] = np.where(random.random(count) < self._epsilon, random.integers(3, size=count), greedy)
        steps["probability"] = self._epsilon / 3 + (1 - self._epsilon) * (steps["action"] == greedy)
        mean = chance(seen, steps["action"])
        steps["reward"] = random.random(count) < mean if self._noise == "binary" else random.normal(mean, 0.3)
        return steps


class Amounts:
    """The logs choose 7, with noise that reaches from 4 to 10. The reward is the amount."""

    def __init__(self, amount):
        self.policy = Rule(AMOUNTS, lambda seen: np.full((len(seen), 1), amount, np.float32))
        low, high = max(0, amount - 3), min(10, amount + 3)
        self.truth = (low + high) / 2

    def logs(self, random, count):
        steps, draws = np.zeros(count, step_dtype(AMOUNTS)), Random(int(random.integers(2**32)))
        steps["observation"], steps["exploration"] = random.standard_normal((count, 2)), 0.3
        for step in steps:
            step["action"], step["probability"] = bounded_noise([7.0], AMOUNTS.action, 0.3, draws)
        steps["reward"] = random.normal(steps["action"][:, 0] + steps["observation"][:, 0])
        return steps


PROBLEMS = {
    "binary rewards, ε 0.3": lambda: Choices(0, 0.3),
    "binary rewards, ε 0.05": lambda: Choices(0, 0.05),
    "Gaussian rewards, ε 0.05, a small change": lambda: Choices(0.8, 0.05, "Gaussian"),
    "a Box action": lambda: Amounts(8.5),
}
