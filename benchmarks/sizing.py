"""The unit costs behind the sizing table, and what a second rank gains."""

import time

import numpy as np
import psutil

from benchmarks.measuring import run_rows
from benchmarks.timing import STEP_FLOATS
from headrace_learner.replay.table import StepTable
from tests.support.loop import running_loop
from tests.support.ranks import torchrun

_SPACES = {"observation": {"type": "box", "shape": [STEP_FLOATS]}, "action": {"type": "discrete", "n": 2}}
_EPISODE_STEPS = 200


def _record(agent, steps, seed):
    """Random observations and rewards, which compress no better than real ones."""
    random = np.random.default_rng(seed)
    for _ in range(steps // _EPISODE_STEPS):
        observations = random.standard_normal((_EPISODE_STEPS + 1, STEP_FLOATS), np.float32)
        columns = random.integers(2, size=_EPISODE_STEPS), observations[1:], random.random(_EPISODE_STEPS)
        agent.episode(observations[0]).record_many(*columns, terminated=True)
    agent.flush()


def costs():
    warm_up, steps = 1_000_000, 4_000_000
    with running_loop(spaces=_SPACES, training={"replay_ratio": 0}) as loop:
        agent, children = loop.agent(), {"broker": loop.broker.child, "learner": loop.learner}

        def cpu_after(count, total):
            _record(agent, count, total)
            loop.until(lambda status: status.stored == total, "every step")
            return {name: sum(psutil.Process(child.process.pid).cpu_times()[:2]) for name, child in children.items()}

        before, after = cpu_after(warm_up, warm_up), cpu_after(steps, warm_up + steps)
        for name in children:
            yield f"{name}: {1e6 * (after[name] - before[name]) / steps:.2f} µs of CPU a step"
        logs = loop.folder.glob(f"kafka/topics/{loop.topics.transitions}-*/*.log")
        yield f"Kafka: {sum(log.stat().st_size for log in logs) / (warm_up + steps):.0f} bytes a step"
        store = loop.run("store info")
        yield f"store: {store['disk_bytes'] / store['held']:.0f} bytes a step"
        yield f"working set: {StepTable.slot_bytes(agent.spaces)} bytes a step, without priorities"


def ranks():
    """Eager updates on a backlog. One agent's steps are all on one rank, which costs the other no less."""
    for hidden, batch_size in (([64, 64], 128), ([256, 256], 2048)):
        sections = {"algorithm": {"hidden": hidden, "batch_size": batch_size}, "rollout": {"interval_seconds": 100}}
        with running_loop(spaces=_SPACES, training={"replay_ratio": 100, "compile": False}, **sections) as loop:
            _record(loop.agent(), 20_000, 0)
            alone = _update_rate(loop)
            loop.stop()
            branch = loop.status().branch
            torchrun(loop)
            loop.until(lambda status, old=branch: status.branch > old, "two ranks")
            both = _update_rate(loop)
            yield f"{hidden}, batch {batch_size}: {alone:,.0f} updates/s alone, {both:,.0f} with two ranks"


def _update_rate(loop):
    started = loop.status().updates
    first = loop.until(lambda status: status.updates > started + 64, "training")
    time.sleep(5)
    last = loop.status()
    return 1e6 * (last.updates - first.updates) / (last.created_at - first.created_at)


if __name__ == "__main__":
    run_rows(__doc__, costs, ranks)
