"""Commands, SDK calls and the loop, on inputs small and large that no peer is compared on: `make bench-wide`."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from benchmarks.measuring import run_rows, spread
from benchmarks.timing import microseconds
from headrace_schemas.framing import frame
from tests.support.loop import HEADRACE, headrace, running_loop
from tests.support.plain_steps import plain
from tests.support.waiting import wait_until

_UNTRAINED = {"replay_ratio": 0}
_SEEN = np.zeros(4, np.float32)
_COMMANDS = [
    *(["topics"], ["status"], ["policies list"], ["policies show", 1], ["export", "--output", "policy.onnx"]),
    *(["evaluate"], ["replay", "--by", "agent"], ["forget", "--list"], ["checkpoints list"], ["checkpoints verify"]),
    *(["store info"], ["store verify"], ["store sample"]),
]


def seconds(call, *arguments, **options):
    started = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - started


def await_stored(loop, count):
    return loop.until(lambda status: status.stored == count, "every step", 300)


def fill(loop, count):
    """Episodes of 250 steps, of 4 floats each."""
    random = np.random.default_rng(0)
    pool, actions = random.standard_normal((400, 250, 4), np.float32), random.integers(2, size=250)
    with loop.agent() as agent:
        for number in range(count // 250):
            agent.episode(_SEEN).record_many(actions, pool[number % len(pool)], actions, True)
    await_stored(loop, count)


def starts():
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            "Python alone": lambda _: [sys.executable, "-c", ""],
            "`import headrace_agents`": lambda _: [sys.executable, "-c", "import headrace_agents"],
            "`headrace --help`": lambda _: [*HEADRACE, "--help"],
            "`headrace init`": lambda number: [*HEADRACE, "init", Path(folder, f"{number}.toml")],
        }
        for name, command in cases.items():
            times = [1000 * seconds(subprocess.run, command(n), check=True, capture_output=True) for n in range(7)]
            yield f"ms for {name}: {spread(times)}"


def commands():
    times = {}
    for count in (100_000, 1_000_000):
        with running_loop(training={"replay_ratio": 0.001}) as loop:
            fill(loop, count)
            loop.until(lambda status: status.live_version > 1, "a trained version")
            loop.stop()
            loop.start()
            rebuild = ["reproduce", "--version", loop.status().live_version, "--output", "rebuilt.onnx"]
            for name, *options in [*_COMMANDS, rebuild]:
                took = seconds(headrace, *name.split(), loop.config, *options, cwd=loop.folder)
                times.setdefault(name, []).append(took)
            loop.stop()
            times.setdefault("learn --until-idle", []).append(seconds(loop.run, "learn", "--until-idle"))
    for name, (small, large) in times.items():
        yield f"Seconds for `headrace {name}` with 100,000 steps, and with 1,000,000: {small:.2f}, {large:.2f}"


def _calls(name, space, pool, count):
    """`pool` holds 100 different observations."""
    spaces = {"observation": space, "action": {"type": "discrete", "n": 2}}
    with running_loop(spaces=spaces, training=_UNTRAINED, rewards={"window_seconds": 3600}) as loop:
        agent, seen, actions, repeats = loop.agent(), pool[0], np.zeros(len(pool), int), min(count // 20, 2000)
        started, episode = time.perf_counter(), agent.episode(seen)
        for number in range(count):
            episode.record(0, pool[number % len(pool)], 1.0)
        await_stored(loop, count)
        yield f"Steps/s into the store, {name}: {count / (time.perf_counter() - started):,.0f}"
        group = [agent.episode(seen) for _ in range(10)]
        calls = {
            "episode": (1, lambda: agent.episode(seen)),
            "record": (1, lambda: episode.record(0, seen, 1.0)),
            "record_many, a step": (len(pool), lambda: episode.record_many(actions, pool, actions)),
            "act plus observe": (1, lambda: (episode.act(), episode.observe(seen, 1.0))),
            "the same for 10 at once, each": (10, lambda: (agent.act(group), [e.observe(seen, 1.0) for e in group])),
            "decide": (1, lambda: agent.decide(seen)),
            "reward": (1, lambda: agent.reward("decision", 1.0)),
            "record plus flush": (1, lambda: (episode.record(0, seen, 1.0), agent.flush())),
        }
        medians = {
            call: np.median(microseconds(work, 20 if "flush" in call else max(5, repeats // steps))) / steps
            for call, (steps, work) in calls.items()
        }
        yield f"µs with {name}: " + "; ".join(f"{call} {median:,.1f}" for call, median in medians.items())


def _box(shape, dtype="float32"):
    values = np.random.default_rng(0).uniform(0, 255, (100, *shape)).astype(dtype)
    return {"type": "box", "shape": shape, "dtype": dtype}, values


def vectors():
    yield from _calls("17 floats", *_box([17]), 500_000)
    yield from _calls("170 floats", *_box([170]), 200_000)


def images():
    yield from _calls("84×84×4 bytes", *_box([84, 84, 4], "uint8"), 10_000)
    yield from _calls("84×84 floats", *_box([84, 84]), 10_000)


def dicts():
    for keys in (20, 200):
        (part, _), (_, values), names = _box([2]), _box([keys, 2]), [f"sensor{number}" for number in range(keys)]
        space = {"type": "dict", "spaces": dict.fromkeys(names, part)}
        pool = [dict(zip(names, row, strict=True)) for row in values]
        yield from _calls(f"a Dict of {keys} keys", space, pool, 2_000_000 // keys)


def one_step():
    with running_loop(training=_UNTRAINED) as loop:
        agent, (_, pool), total = loop.agent(), _box([4]), 0
        for count in (50_000, 500_000):
            started = time.perf_counter()
            for number in range(count):
                agent.episode(pool[number % 100]).record(0, pool[(number + 50) % 100], 1.0, True)
            await_stored(loop, total := total + count)
            yield f"Steps/s into the store, {count:,} one-step episodes: {count / (time.perf_counter() - started):,.0f}"


def plain_records():
    with running_loop(training=_UNTRAINED) as loop:
        record, total = {"producer_id": os.urandom(16), "observation": [0.5] * 4, "next_observation": [1.5] * 4}, 0
        producer = loop.cluster.producer({"linger.ms": 5, "queue.buffering.max.messages": 0})
        for count in (1, 20_000, 200_000):  # The first only connects.
            messages = [frame("Transition", plain(**record, sequence=n, index=n)) for n in range(total, total + count)]
            started = time.perf_counter()
            for message in messages:
                producer.produce(loop.topics.transitions, message, b"plain")
            producer.flush(60)
            await_stored(loop, total := total + count)
            if count > 1:
                yield f"Steps/s into the store, {count:,} plain records: {count / (time.perf_counter() - started):,.0f}"


def fleet():
    """The agents share this process, each with its own clients and threads."""
    with running_loop(training=_UNTRAINED) as loop:
        loop.agent().close()
        process, agents, times, total = psutil.Process(), [], [], 0
        threads, files, memory = process.num_threads(), process.num_fds(), process.memory_info().rss
        for count in (10, 100):
            while len(agents) < count:
                times.append(1000 * seconds(lambda: agents.append(loop.agent())))
            started = time.perf_counter()
            for episode in [agent.episode(_SEEN) for agent in agents] * 2000:
                episode.record(0, _SEEN, 1.0)
            await_stored(loop, total := total + 2000 * count)
            rate, idle = 2000 * count / (time.perf_counter() - started), process.cpu_percent(2)
            yield (
                f"{count} agents: {rate:,.0f} steps/s into the store. Each starts in {spread(times)} ms, and holds "
                f"{(process.num_threads() - threads) / count:.0f} threads, {(process.num_fds() - files) / count:.0f} "
                f"descriptors, {(process.memory_info().rss - memory) / count / 2**20:.1f} MB and, when idle, "
                f"{idle / count:.2f}% of a core"
            )
        with ThreadPoolExecutor(len(agents)) as pool:
            list(pool.map(lambda agent: agent.close(), agents))


def large_model():
    for width in (1120, 3540):
        with running_loop(algorithm={"hidden": [width, width]}, training=_UNTRAINED) as loop:
            loop.stop()
            restart, start = seconds(loop.start), seconds(lambda: loop.agent().close())
            episode, path = loop.agent().episode(_SEEN), loop.folder / "policy.onnx"
            act = np.median(microseconds(lambda e=episode: (e.act(), e.observe(_SEEN, 1.0)), 200))
            export, listing = seconds(loop.run, "export", "--output", path), seconds(loop.run, "policies list")
            yield (
                f"A model of {path.stat().st_size / 1e6:.0f} MB: the learner restarts in {restart:.1f} s, an agent "
                f"starts and closes in {start:.2f} s, act plus observe takes {act:,.0f} µs, `export` {export:.2f} s "
                f"and `policies list` {listing:.2f} s"
            )


def large_store():
    """The steps take about 160 MB as tensors. Half of a small budget is left to buffers."""
    for memory_mb in (2048, 32):
        replay, training = {"capacity": 2_000_000, "memory_mb": memory_mb}, {"compile": False}
        with running_loop(replay=replay, training=training) as loop:
            fill(loop, 2_000_000)
            updates = loop.status().updates
            first = loop.until(lambda status, updates=updates: status.updates > updates + 3000, "a warm-up")
            time.sleep(4)
            last = wait_until(loop.status, "a status")
            rate = (last.updates - first.updates) * 1e6 / (last.created_at - first.created_at)
            yield f"Updates/s from 2,000,000 steps, with a budget of {memory_mb} MB: {rate:,.0f}"


def outage():
    times = {}
    with running_loop(training=_UNTRAINED) as loop:
        agent = loop.agent()
        episode = agent.episode(_SEEN)
        for state, change in [("up", lambda: None), ("down", loop.broker.stop)]:
            change()
            times[state] = microseconds(lambda: (episode.act(), episode.observe(_SEEN, 1.0)), 200_000)
        agent.close(0)
    for state, values in times.items():
        yield f"Act plus observe with Kafka {state}, µs: {np.median(values):.1f} (p99 {np.percentile(values, 99):.0f})"


if __name__ == "__main__":
    rows = starts, commands, vectors, images, dicts, one_step, plain_records, fleet, large_model, large_store, outage
    run_rows(__doc__, *rows)
