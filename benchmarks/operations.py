"""What telemetry costs, and how fast the log is searched: `make bench-operations`."""

import os
import signal
import time
from contextlib import ExitStack
from unittest import mock

import httpx
import numpy as np

from benchmarks.measuring import run_rows, spread
from headrace_infra.broker.server import free_port
from tests.support.loop import HEADRACE, running_loop
from tests.support.otlp import receiver

_TURNS, _TURN_SECONDS, _STEPS = 30, 2, 10_000_000


class Contender:
    """A CartPole loop that runs only in its turns."""

    def __init__(self, stack, **variables):
        with mock.patch.dict(os.environ, variables):
            self.loop = loop = stack.enter_context(running_loop(spaces={"env": "CartPole-v1"}))
            agents = [loop.spawn("agent", [*HEADRACE, "agent", loop.config]) for _ in range(2)]
        self._children, self.rates = [loop.learner, *agents], []
        loop.until(lambda status: status.stored > 20_000, "a warm-up")
        self._signal(signal.SIGSTOP)
        stack.callback(self._signal, signal.SIGCONT)

    def _signal(self, number):
        for child in self._children:
            child.process.send_signal(number)

    def take_turn(self, meanwhile=lambda: None):
        self._signal(signal.SIGCONT)
        time.sleep(0.2)
        first = self.loop.status()
        meanwhile()
        time.sleep(_TURN_SECONDS)
        last = self.loop.status()
        self._signal(signal.SIGSTOP)
        self.rates.append((last.stored - first.stored) * 1e6 / (last.created_at - first.created_at))


def telemetry():
    """Both cores are busy, and the receiver shares them. Short turns let the machine's noise fall on both sides."""
    with receiver() as (address, spans, _), ExitStack() as stack, httpx.Client(trust_env=False) as client:
        plain, port = Contender(stack), free_port()
        exporting = Contender(stack, OTEL_EXPORTER_OTLP_ENDPOINT=address, HEADRACE_METRICS__PROMETHEUS_PORT=str(port))
        for turn in range(_TURNS):
            plain.take_turn()
            exporting.take_turn(
                lambda turn=turn: turn % 7 or client.get(f"http://127.0.0.1:{port}/metrics").raise_for_status()
            )
    costs = 100 * (1 - np.array(exporting.rates) / plain.rates)
    yield (
        f"Steps/s with no exporter {spread(plain.rates)}, and with OTLP and Prometheus {spread(exporting.rates)}: "
        f"{costs.mean():.1f} ± {2 * costs.std(ddof=1) / _TURNS**0.5:.1f}% less, with {len(spans):,} spans"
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
