"""A task for rollouts: action 1 pays where the first observed value is above 0, and action 0 elsewhere."""

import numpy as np

from headrace_schemas.control import Change
from tests.support.waiting import wait_until

RULE_ACCURACY = 0.66


def rule(seen):
    return int(seen[0] > 1)


def sabotage(steps):
    return {"reward": -steps.reward}


class Doors:
    def __init__(self, loop, **options):
        self.loop, self.agent, self.random = loop, loop.agent(**options), np.random.default_rng(0)
        self.pay, self.otherwise = 1.0, 0.0

    def seen(self):
        return self.random.standard_normal(4)

    def reward(self, seen, action):
        return self.pay if action == (seen[0] > 0) else self.otherwise

    def play(self, episodes=20, steps=2):
        """Gives the versions that served them."""
        versions = []
        for _ in range(episodes):
            episode = self.agent.episode(seen := self.seen())
            while not episode.done:
                reward = self.reward(seen, episode.act())
                episode.observe(seen := self.seen(), reward, episode.steps == steps - 1)
            versions.append(episode.version)
        return versions

    def until(self, condition, what, work=None, seconds=120):
        return self.loop.until(lambda status: condition(status) or ((work or self.play)() and False), what, seconds)

    def until_change(self, kind, work=None):
        """Gives the first. The log is watched, which is quicker than reading the topic."""
        self.until(lambda _: f": {kind.replace('_', ' ')}: " in self.loop.learner.log.read_text(), kind, work)
        return wait_until(lambda: history(self.loop, kind), f"the record of {kind}")[0]


def history(loop, *kinds):
    return [change for change in loop.records(loop.topics.history, Change) if not kinds or change.kind in kinds]
