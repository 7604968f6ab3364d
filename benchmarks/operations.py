"""What telemetry costs, and how fast the log is searched: `make bench-operations`."""

import os
import statistics
import time

import httpx
import numpy as np

from benchmarks.measuring import run_rows, spread
from headrace_infra.broker.server import free_port
from tests.support.loop import HEADRACE, running_loop
from tests.support.otlp import receiver

_PAIRS, _SECONDS, _STEPS = 6, 8, 10_000_000


def steps_a_second(loop, address):
    """With an address, spans and metrics go there, and Prometheus's page is read each 5 s."""
    port = free_port()
    os.environ |= {"OTEL_EXPORTER_OTLP_ENDPOINT": address, "HEADRACE_METRICS__PROMETHEUS_PORT": str(address and port)}
    loop.start()
    agents = [loop.spawn("agent", [*HEADRACE, "agent", loop.config]) for _ in range(2)]
    stored = loop.status().stored
    first = loop.until(lambda status: status.stored > stored + 15_000, "a warm-up")
    for _ in range(2):
        time.sleep(_SECONDS / 2)
        if address:
            httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).raise_for_status()
    last = loop.status()
    for agent in agents:
        agent.stop()
    loop.stop()
    watching = (last.phases["watch"] - first.phases["watch"]) / (sum(last.phases.values()) - sum(first.phases.values()))
    return (last.stored - first.stored) * 1e6 / (last.created_at - first.created_at), watching


def telemetry():
    """CartPole through the whole loop, which keeps both cores busy. The receiver shares them."""
    with running_loop(spaces={"env": "CartPole-v1"}) as loop, receiver() as (address, spans, _):
        loop.stop()
        runs = {"": [], address: []}
        for pair in range(_PAIRS):
            for key in list(runs)[:: 1 if pair % 2 else -1]:
                runs[key].append(steps_a_second(loop, key))
    off, on = ([rate for rate, _ in rates] for rates in runs.values())
    costs = [100 * (1 - exporting / plain) for plain, exporting in zip(off, on, strict=True)]
    watching = statistics.median(share for _, share in runs[""])
    yield (
        f"Steps/s with no exporter {spread(off)}, and with OTLP and Prometheus {spread(on)}: {spread(costs, 1)}% less, "
        f"for {len(spans):,} spans. Returns, conditions and the heartbeat take {watching:.1%} of the learner's time."
    )


def search():
    random = np.random.default_rng(0)
    seen, actions = random.standard_normal((200, 250, 4), np.float32), random.integers(2, size=250)
    with running_loop(kafka={"partitions": 4}) as loop:
        loop.stop()
        agents, episodes = [loop.agent(agent_id=f"agent-{number}") for number in range(8)], []
        for number in range(_STEPS // 250):
            episodes.append(episode := agents[number % 8].episode(seen[0, 0]))
            episode.record_many(actions, seen[number % 200], actions, True)
            if number % 400 == 399:
                for agent in agents:
                    agent.flush()
        cases = {
            "one episode": lambda: ["--episode", episodes[random.integers(len(episodes))].id],
            "the mean reward by agent": lambda: ["--by", "agent"],
        }
        for name, arguments in cases.items():
            seconds = []
            for _ in range(3):
                started = time.perf_counter()
                rows = loop.run("replay", *arguments())["rows"]
                seconds.append(time.perf_counter() - started)
            assert sum(row.get("steps", 1) for row in rows) in (250, _STEPS)
            yield f"Seconds from the shell for {name}, among {_STEPS:,} steps: {spread(seconds, 1)}"
        for suffix in ("jsonl", "parquet"):
            started = time.perf_counter()
            count = loop.run("replay", "--limit", 500_000, "--output", loop.folder / f"steps.{suffix}")["rows"]
            yield f"Steps/s into a {suffix} file: {count / (time.perf_counter() - started):,.0f}"


if __name__ == "__main__":
    run_rows(__doc__, telemetry, search)
