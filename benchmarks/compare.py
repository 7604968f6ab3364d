"""Headrace beside Stable-Baselines3, both measured in one run: `make bench`, or `make bench ARGS="act ingest"`."""

import json
import os
import statistics
import tempfile
import time

import numpy as np
import torch

from benchmarks import peers
from benchmarks.measuring import rate, rounds_of, run_rows, spread, synthetic_steps, trainer_on
from headrace_schemas.framing import frame
from headrace_schemas.records import PolicyVersion, now_micros
from headrace_schemas.spaces import Spaces
from tests.support.loop import HEADRACE, headrace, running_loop
from tests.support.plain_steps import plain

_SEEDS = range(10)


def demo(env, seed):
    with tempfile.TemporaryDirectory() as folder:
        options = ["--env", env, "--seed", seed, "--max-seconds", 60, "--dir", folder, "--json"]
        return json.loads(headrace("demo", *options, check=False).stdout)


def summary(runs):
    seconds, steps = ([run[key] for run in runs] for key in ("seconds", "steps"))
    return f"{spread(seconds, 1)} s, {spread(steps)} steps, {sum(run['solved'] for run in runs)} of {len(runs)} solved"


def cartpole():
    threads = peers.fastest_threads()
    pairs = [(demo("CartPole-v1", seed), peers.time_to_target(seed, threads)) for seed in _SEEDS]
    ours, theirs = zip(*pairs, strict=True)
    ratio = statistics.median(run["seconds"] for run in theirs) / statistics.median(run["seconds"] for run in ours)
    yield f"CartPole-v1 to 475: Headrace {summary(ours)}; SB3 ({threads} threads) {summary(theirs)}; {ratio:.1f}×"


def acrobot():
    yield f"Acrobot-v1 to −100: Headrace {summary([demo('Acrobot-v1', seed) for seed in _SEEDS[:3]])}"


def updates():
    spaces = Spaces.of((4,), 2)
    steps = synthetic_steps(spaces, 100_000)
    plain = {"batch_size": 64, "layer_norm": False, "double": False, "dueling": False, "n_step": 1}
    recipes = {
        "SB3's network and algorithm": {"algorithm": plain, "replay": {"priority_exponent": 0}},
        "all of Headrace's defaults": {"algorithm": {"batch_size": 64}},
    }
    theirs = peers.updates([64, 64], 64)
    for name, recipe in recipes.items():
        ours = rounds_of(trainer_on(steps, spaces, recipe))
        ours(), theirs()
        rates = list(zip(*[(rate(ours), rate(theirs)) for _ in range(7)], strict=True))
        ratio = statistics.median(rates[0]) / statistics.median(rates[1])
        yield f"Updates/s, 64×64, batch 64, {name}: Headrace {spread(rates[0])}; SB3 {spread(rates[1])}; {ratio:.1f}×"


def microseconds(call, count):
    times = np.empty(count)
    for number in range(count):
        started = time.perf_counter_ns()
        call()
        times[number] = time.perf_counter_ns() - started
    return times / 1000


def act():
    torch.set_num_threads(1)
    observation = np.zeros(4, np.float32)
    for hidden in ([64, 64], [256, 256]):
        with running_loop(algorithm={"hidden": hidden}, training={"replay_ratio": 0}) as loop:
            episode, predict = loop.agent().episode(observation), peers.predict(hidden)
            calls = [
                lambda episode=episode: (episode.act(), episode.observe(observation, 1.0, False, False)),
                lambda predict=predict: predict(observation),
            ]
            ours, theirs = np.hstack([[microseconds(call, 4000) for call in calls] for _ in range(5)])
        yield (
            f"One action at {hidden[0]}×{hidden[1]}, µs: act plus observe {np.median(ours):.1f} "
            f"(p99 {np.percentile(ours, 99):.0f}); SB3's predict {np.median(theirs):.1f} "
            f"(p99 {np.percentile(theirs, 99):.0f}); {np.median(theirs) / np.median(ours):.1f}×"
        )


def outage():
    observation, times = np.zeros(4, np.float32), {}
    with running_loop(training={"replay_ratio": 0}) as loop:
        agent = loop.agent()
        episode = agent.episode(observation)
        for state, change in [("up", lambda: None), ("down", loop.broker.stop)]:
            change()
            times[state] = microseconds(lambda: (episode.act(), episode.observe(observation, 1.0)), 200_000)
        agent.close(0)
    for state, values in times.items():
        yield f"Act plus observe with Kafka {state}, µs: {np.median(values):.1f} (p99 {np.percentile(values, 99):.0f})"


def other_inputs():
    """Into the store, as in `ingest`: inputs that nothing was tuned to."""
    random = np.random.default_rng(0)
    with running_loop() as loop:
        record = {"producer_id": os.urandom(16), "observation": [0.5] * 4, "next_observation": [1.5] * 4}
        messages = [frame("Transition", plain(**record, sequence=n, index=n)) for n in range(90_000)]
        started = time.perf_counter()
        loop.produce(loop.topics.transitions, messages, key=b"plain")
        loop.until(lambda status: status.stored == len(messages), "every step")
        seconds = time.perf_counter() - started
        yield f"Steps/s into the store, plain `Transition` records: {len(messages) / seconds:,.0f}"
    for name, shape, count in [("one-step episodes", (4,), 300_000), ("84×84 floats", (84, 84), 10_000)]:
        spaces = {"observation": {"type": "box", "shape": shape}, "action": {"type": "discrete", "n": 2}}
        with running_loop(spaces=spaces, training={"replay_ratio": 0}) as loop:
            agent, pool = loop.agent(), random.standard_normal((100, *shape), np.float32)
            started = time.perf_counter()
            for number in range(count):
                agent.episode(pool[number % 100]).record(0, pool[(number + 50) % 100], 1.0, True)
            loop.until(lambda status, count=count: status.stored == count, "every step")
            yield f"Steps/s into the store, {name}, training off: {count / (time.perf_counter() - started):,.0f}"


def ingest():
    """From the first call until the learner, which trains meanwhile, reports the last step stored."""
    random = np.random.default_rng(0)
    # Enough different observations that compression finds no repeats which real steps would not have.
    pool, actions = random.standard_normal((500, 256, 17), np.float32), random.integers(2, size=256)
    rewards = random.random(256)

    def singly(episode, observations):
        for action, observation, reward in zip(actions.tolist(), observations, rewards.tolist(), strict=True):
            episode.record(action, observation, reward, False, False)

    def packed(episode, observations):
        episode.record_many(actions, observations, rewards)

    spaces = {"observation": {"type": "box", "shape": [17]}, "action": {"type": "discrete", "n": 2}}
    with running_loop(spaces=spaces) as loop:
        agent, total = loop.agent(), 0
        for name, fill, episodes in [("one `record` a step", singly, 2000), ("256 a call", packed, 8000)]:
            rates = []
            for _ in range(5):
                started, total = time.perf_counter(), total + episodes * 256
                for number in range(episodes):
                    fill(agent.episode(pool[0, 0]), pool[number % len(pool)])
                loop.until(lambda status, total=total: status.stored == total, "every step")
                rates.append(episodes * 256 / (time.perf_counter() - started))
            yield f"Steps/s into the store, 17 floats, {name}: {spread(rates)}"


def swap():
    """From before a version's transaction opens until `act` uses it or a later one, while the loop trains."""
    with running_loop(spaces={"env": "CartPole-v1"}, rollout={"keep_versions": 1000}) as loop:
        loop.spawn("agent", [*HEADRACE, "agent", loop.config])
        agent, observation = loop.agent(), np.zeros(4, np.float32)
        loop.until(lambda status: status.live_version > 3, "training to start")
        first, used_at = agent.version + 1, {}
        while len(used_at) < 500:
            time.sleep(0.001)
            episode = agent.episode(observation)
            episode.act()
            used_at |= dict.fromkeys(range(first + len(used_at), episode.version + 1), now_micros())
        manifests = [part.manifest for part in loop.records(loop.topics.policies, PolicyVersion)]
    delays = [(used_at[m.version] - m.created_at) / 1000 for m in manifests if m.version in used_at]
    p50, p99 = np.percentile(delays, [50, 99])
    yield f"Publish to in use, ms, {len(delays)} versions: p50 {p50:.0f}, p99 {p99:.0f}, max {max(delays):.0f}"


if __name__ == "__main__":
    run_rows(__doc__, updates, act, outage, ingest, other_inputs, swap, cartpole, acrobot)
