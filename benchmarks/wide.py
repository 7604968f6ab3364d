"""The loop on inputs and in states that no peer is compared on: `make bench-wide`."""

import os
import time

import numpy as np

from benchmarks.measuring import run_rows
from benchmarks.timing import microseconds
from headrace_schemas.framing import frame
from tests.support.loop import running_loop
from tests.support.plain_steps import plain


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


if __name__ == "__main__":
    run_rows(__doc__, outage, other_inputs)
