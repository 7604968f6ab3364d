"""ε-greedy choices, with the probability that off-policy estimates need."""

from random import Random


def epsilon_greedy(greedy: int, choices: int, epsilon: float, random: Random) -> tuple[int, float]:
    """A random draw can land on the greedy action too, and its probability counts both ways there."""
    action = random.randrange(choices) if random.random() < epsilon else greedy
    return action, epsilon / choices + (1 - epsilon if action == greedy else 0.0)
