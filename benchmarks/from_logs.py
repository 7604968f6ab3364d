"""The first version that a loop learns from a mediocre controller's logs, beside that controller."""

from contextlib import closing

import gymnasium
import numpy as np

from benchmarks.onnx_returns import returns_of
from headrace_agents.environments import make_environments
from tests.support.loop import running_loop

_STEPS, _EPISODES = 40_000, 300


def balance(seen, random, noise):
    """Pushes the way that the pole leans, hardly heeds how it turns, and ignores the cart."""
    actions = (seen[:, 2] + 0.01 * seen[:, 3] > 0).astype(np.int64)
    return np.where(random.random(len(seen)) < noise, random.integers(2, size=len(seen)), actions)


def swing(seen, random, noise):
    """Pumps energy in weakly, and holds near the top."""
    angle, speed = np.arctan2(seen[:, 1], seen[:, 0]), seen[:, 2]
    shortfall = 15 * (1 - seen[:, 0]) - speed**2 / 2
    torque = np.where(seen[:, 0] > 0.9, -8 * angle - 1.5 * speed, 0.6 * np.tanh(speed * shortfall))
    return np.float32(np.clip(torque + random.normal(0, 4 * noise, len(seen)), -2, 2))[:, None]


def first_version(env_id, controller):
    with running_loop(spaces={"env": env_id}, algorithm={"closeness": 0.1}, training={"min_steps": _STEPS}) as loop:
        agent, env, steps = loop.agent(), gymnasium.make(env_id), 0
        while steps < _STEPS:
            seen, _ = env.reset(seed=steps)
            episode = agent.episode(seen)
            while not episode.done:
                seen, *outcome, _ = env.step(action := controller(seen[None])[0])
                episode.record(action, seen, *outcome)
            steps += episode.steps
        loop.until(lambda status: status.live_version, "the first version", 300)
        loop.run("export", "--version", 1, "--output", loop.folder / "first.onnx")
        return (loop.folder / "first.onnx").read_bytes()


def from_logs():
    for env_id, rule in [("CartPole-v1", balance), ("Pendulum-v1", swing)]:
        for noise in (0.3 if rule is balance else 0.1, 0):
            random = np.random.default_rng(0)

            def controller(seen, rule=rule, random=random, noise=noise):
                return rule(seen, random, noise)

            with closing(make_environments(env_id, _EPISODES)) as fresh:
                theirs, ours = (returns_of(policy, fresh) for policy in (controller, first_version(env_id, controller)))
            error = 1.96 * np.std(ours - theirs) / _EPISODES**0.5
            yield (
                f"{env_id}, from {_STEPS:,} steps of a controller with noise {noise}: controller {theirs.mean():.1f}, "
                f"version 1 {ours.mean():.1f}; difference {np.mean(ours - theirs):+.1f} ± {error:.1f}"
            )
