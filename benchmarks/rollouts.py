"""What the guard decides, what it costs, and what it spares the fleet: `make bench-rollouts`."""

import statistics
import time
from collections import Counter
from contextlib import closing
from functools import cache

import gymnasium
import numpy as np
from matplotlib.figure import Figure

from benchmarks.learning import CURVES, demo
from benchmarks.measuring import run_rows, spread
from headrace_agents import Agent, Pacer
from headrace_agents.evaluation import greedy_returns
from headrace_agents.policy import Policy
from headrace_infra import policies
from headrace_infra.reading import PartitionReader
from headrace_learner.validation import off_policy
from headrace_schemas.records import Rollout
from tests.support.doors import history
from tests.support.logged_problems import PROBLEMS
from tests.support.loop import HEADRACE, running_loop
from tests.support.simulated_rollouts import RETURNS, roll_out
from tests.support.waiting import wait_until

_ROLLOUTS, _FLEET_STEPS, _SEEDS, _BIN_STEPS = 1000, 180_000, 2, 3000


def simulated():
    for kind, draw in RETURNS.items():
        for difference in (0, -0.5, 0.5):
            random = np.random.default_rng(1)
            runs = [roll_out(draw, difference, random, each_look=20) for _ in range(_ROLLOUTS)]
            episodes, served = np.array([(run.episodes, run.served) for run in runs]).T
            yield (
                f"{kind}, {difference:+g} deviations: {dict(Counter(run.verdict for run in runs))}; episodes: median "
                f"{np.median(episodes):,.0f}, 95th percentile {np.percentile(episodes, 95):,.0f}; "
                f"the candidate served {served.sum() / episodes.sum():.1%}"
            )


def coverage():
    for name, make in PROBLEMS.items():
        problem, random = make(), np.random.default_rng(1)
        runs = [off_policy.one_step(problem.policy, problem.logs(random, 2000))[:2] for _ in range(_ROLLOUTS)]
        told = [run for run in runs if run[0].estimate is not None]
        covered = Counter(found.check for run in told for found in run if found.low <= problem.truth <= found.high)
        rates = ", ".join(f"{check} {count / len(told):.1%}" for check, count in covered.items())
        yield f"{name}, 2,000 steps: {rates}; {len(runs) - len(told)} of {len(runs):,} could not tell"


def cartpole():
    runs = [demo("CartPole-v1", 475, seed, "guarded") for seed in range(5)]
    yield (
        f"CartPole-v1 under guarded: {sum(run['solved'] for run in runs)} of 5 reach 475; "
        f"{spread([run['steps'] for run in runs])} steps, {spread([run['seconds'] for run in runs], 1)} s; "
        f"on 100 fresh episodes {', '.join(format(run['again'], '.0f') for run in runs)}"
    )


def greedy_by_step(strategy, seed):
    """Every few thousand steps: the greedy return of the newest version, and of the live one."""
    rollout = {"strategy": strategy, "keep_versions": 10_000}
    with running_loop(spaces={"env": "CartPole-v1"}, seed=seed, rollout=rollout) as loop:
        agents = [loop.spawn(f"agent-{n}", [*HEADRACE, "agent", loop.config, "--seed", 2 * seed + n]) for n in (0, 1)]
        loop.until(lambda status: status.stored >= _FLEET_STEPS, "the steps", 900)
        for agent in agents:
            agent.stop()
        loop.stop()
        records = {record.steps // _BIN_STEPS: record for record in loop.records(loop.topics.rollout, Rollout)}
        with (
            PartitionReader(loop.cluster, loop.topics.policies) as reader,
            closing(gymnasium.make_vec("CartPole-v1", 20)) as fresh,
        ):
            score = cache(lambda ref: statistics.fmean(greedy_returns(Policy(policies.fetch(reader, ref)), fresh, 0)))
            return np.array([(one.steps, score(one.latest), score(one.live)) for one in records.values()]).T


def fleet():
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    grid = figure.subplots(_SEEDS, 2, sharex=True, sharey=True)
    for column, strategy in enumerate(["immediate", "guarded"]):
        for seed in range(_SEEDS):
            steps, newest, live = greedy_by_step(strategy, seed)
            axes = grid[seed, column]
            axes.plot(steps / 1000, newest, ".", color="#c2410c", label="the newest version")
            axes.plot(steps / 1000, live, color="#0b6bcb", drawstyle="steps-mid", label="what the fleet runs")
            axes.spines[["top", "right"]].set_visible(False)
            grid[seed, 0].set(ylabel=f"greedy return, seed {seed}", ylim=(0, 520))
            after = slice((live >= 475).argmax() if live.max() >= 475 else -1, None)
            yield (
                f"{strategy}, seed {seed}: the live version's best is {live.max():.0f}; from {steps[after][0]:,.0f} "
                f"on, its lowest is {live[after].min():.0f}, and {(live[after] < 400).mean():.0%} are below 400; "
                f"the newest version's lowest {newest[after].min():.0f}, and {(newest[after] < 400).mean():.0%}"
            )
        grid[0, column].set_title(strategy)
        grid[-1, column].set_xlabel("thousands of steps")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(CURVES / "guarded.png", dpi=90)


def rollback():
    """With the learner down."""
    with running_loop(training={"min_steps": 10}, rollout={"interval_seconds": 0}) as loop:
        loop.send(1000)
        loop.until(lambda status: status.live_version > 2, "two more versions")
        loop.kill()
        agents, from_start, from_order = [loop.agent() for _ in range(5)], [], []
        for version in [1, 2] * 10:
            started = time.time()
            command = loop.spawn("rollback", [*HEADRACE, "policies", "rollback", loop.config, "--version", version])
            while any(agent.version != version for agent in agents):
                time.sleep(0.002)
            from_start.append(1000 * ((now := time.time()) - started))
            assert command.process.wait() == 0
            from_order.append(1000 * now - history(loop, "rolled_back")[-1].created_at / 1000)
    yield f"A rollback reaches 5 agents, ms: {spread(from_order)} from the order, {spread(from_start)} from the shell"


def start_seconds(loop):
    started = time.perf_counter()
    with Agent(loop.topics.name, loop.cluster.bootstrap_servers):
        return time.perf_counter() - started


def versions():
    training = {"min_steps": 1, "replay_ratio": 1, "round_updates": 1}
    with running_loop(training=training, rollout={"interval_seconds": 0}) as loop:
        first = statistics.median(start_seconds(loop) for _ in range(7))
        with Pacer(agent := loop.agent()) as pacer:
            episode = agent.episode(seen := np.zeros(4))
            while agent.version < 10_000:
                pacer.wait()
                episode.record(0, seen, 1.0)
        last = statistics.median(start_seconds(loop) for _ in range(7))
        wait_until(lambda: len(loop.run("policies list", "--count", 10_000)["versions"]) < 210, "the pruning")
        started = time.perf_counter()
        kept = loop.run("policies list", "--count", 10_000)["versions"]
        listing = time.perf_counter() - started
    yield (
        f"An agent starts in {1000 * first:.0f} ms at version 1, and {1000 * last:.0f} ms after 10,000; "
        f"{len(kept)} are kept, and listed in {listing:.1f} s"
    )


def ingest():
    """One-step episodes give the guard the most to do."""
    seen, count = np.zeros(4, np.float32), 300_000
    for strategy in ("immediate", "guarded"):
        with running_loop(rollout={"strategy": strategy}, training={"replay_ratio": 0.001}) as loop:
            agent, started = loop.agent(), time.perf_counter()
            for _ in range(count // 100):
                agent.act(episodes := [agent.episode(seen) for _ in range(100)])
                for episode in episodes:
                    episode.observe(seen, 1.0, True)
            loop.until(lambda status: status.stored == count, "every step")
            yield f"One-step episodes/s, acted and stored, {strategy}: {count / (time.perf_counter() - started):,.0f}"


if __name__ == "__main__":
    run_rows(__doc__, simulated, coverage, cartpole, fleet, rollback, versions, ingest)
