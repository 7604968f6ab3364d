"""The joiner and `headrace serve`, each pinned to one core with the rest on another: `make bench-services`."""

import asyncio
import json
import os
import statistics
import sys
import time
import uuid
from contextlib import closing, contextmanager

import numpy as np
import psutil
import uvloop

from benchmarks.measuring import run_rows, spread
from headrace_infra.broker.server import free_port
from headrace_infra.reading import Tail
from headrace_schemas.decisions import SHARDS, JoinProgress, Tick
from headrace_schemas.records import encode
from tests.support.loop import HEADRACE, running_loop
from tests.support.waiting import wait_until

_MEASURED, _OTHER = sorted(os.sched_getaffinity(0))[:2]
_SPACES = {"observation": {"type": "box", "shape": [17]}, "action": {"type": "discrete", "n": 2}}
_CONNECTIONS, _LOAD_SECONDS = 64, 4


@contextmanager
def quiet_loop(window_seconds):
    """It has a version, and its learner and joiner are stopped."""
    os.sched_setaffinity(0, [_OTHER])
    with running_loop(spaces=_SPACES, rewards={"window_seconds": window_seconds}) as loop:
        loop.stop()
        yield loop


def pinned(loop, name, command):
    os.sched_setaffinity(0, [_MEASURED])
    try:
        return loop.spawn(name, command)
    finally:
        os.sched_setaffinity(0, [_OTHER])


def fill(loop, count, at_once=1000, episode_steps=0, rewarded=True):
    """Ids are random, and each decision has one reward. A flush ends the messages of each `at_once`."""
    agent, seen = loop.agent(), np.random.default_rng(0).standard_normal((1000, 17), np.float32)
    for start in range(0, count, at_once):
        numbers = range(start, start + at_once)
        episodes = [number // episode_steps if episode_steps else None for number in numbers]
        asked = [
            agent.question(seen[n % 1000], id=uuid.uuid4(), episode_id=e)
            for n, e in zip(numbers, episodes, strict=True)
        ]
        decisions = agent.answer(asked)
        for decision in decisions if rewarded else ():
            agent.reward(decision.id, 1.0)
        for episode in set(episodes) - {None}:
            agent.end(episode)
        agent.flush()
    agent.close()


def let_windows_pass(loop):
    """Moves the log's clock on with no gap, so that the last windows are due and no waiting is timed."""
    for _ in range(6):
        time.sleep(1)
        for shard in range(SHARDS):
            loop.produce(loop.topics.decisions, [encode(Tick([]))], partition=shard)


def watch(loop, count, total):
    """Runs a joiner until `count` reaches `total`. Gives (seconds, count, resident MB) at each of its commits."""
    with closing(Tail(loop.cluster, loop.topics.joins, JoinProgress)) as commits:
        commits.poll(0)
        child, seen = pinned(loop, "joiner", [*HEADRACE, "join", loop.config]), []
        wait_until(lambda: "joining 16" in child.log.read_text(), child.last_lines)
        started, process = time.perf_counter(), psutil.Process(child.process.pid)
        while not seen or seen[-1][1] < total:
            assert child.running, child.last_lines()
            for record, _ in commits.poll(0.05)[-1:]:
                done = sum(shard.counts.get(count, 0) for shard in record.shards)
                seen.append((time.perf_counter() - started, done, process.memory_info().rss / 2**20))
    return seen


def join():
    cases = [
        ("one-step, 60 in a message", 1_000_000, {}),
        ("episodes of 5", 300_000, {"episode_steps": 5}),
        ("one-step, about 1 in a message", 50_000, {"at_once": 10}),
    ]
    for name, count, options in cases:
        with quiet_loop(window_seconds=2) as loop:
            fill(loop, count, **options)
            let_windows_pass(loop)
            seconds = watch(loop, "transitions", count)[-1][0]
            yield f"Joined decisions/s from a backlog of {count:,}, {name}: {count / seconds:,.0f}"


def windows():
    with quiet_loop(window_seconds=86_400) as loop:
        fill(loop, count := 5_000_000, rewarded=False)
        seen = watch(loop, "decisions", count)
        peaks = [max(mb for _, done, mb in seen if 0 <= million * 10**6 - done < 10**6) for million in range(1, 6)]
        disk = sum(file.stat().st_size for file in loop.settings.loop_dir.glob("joiner-0/cache/*")) / 2**20
        yield (
            f"The joiner's peak MB while each million of 5 M windows opens: {', '.join(f'{mb:.0f}' for mb in peaks)}; "
            f"{disk:,.0f} MB on disk; {count / seen[-1][0]:,.0f} opened/s"
        )


async def load(port):
    """Each connection sends its next request as soon as it has an answer. Gives every latency, in ms."""
    body = json.dumps({"observation": np.random.default_rng(0).standard_normal(17).tolist()}).encode()
    request = (
        b"POST /decide HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
    )
    request, latencies, deadline = request % (len(body), body), [], time.perf_counter() + _LOAD_SECONDS

    async def connection():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (started := time.perf_counter()) < deadline:
            writer.write(request)
            answer = await reader.readuntil(b"}")
            assert answer.startswith(b"HTTP/1.1 200"), answer
            latencies.append(1000 * (time.perf_counter() - started))
        writer.close()

    await asyncio.gather(*(connection() for _ in range(_CONNECTIONS)))
    return latencies


def answers(port):
    try:
        return uvloop.run(load(port))
    except (ConnectionError, AssertionError):
        return None


def serve():
    with quiet_loop(window_seconds=600) as loop:
        peer = [sys.executable, "-m", "benchmarks.fastapi_peer"]
        commands = {
            "headrace serve": [*HEADRACE, "serve", loop.config, "--port"],
            "FastAPI and SB3, def": [*peer, "def"],
            "FastAPI and SB3, async def": [*peer, "async"],
        }
        ports = {name: free_port() for name in commands}
        for number, (name, command) in enumerate(commands.items()):
            child = pinned(loop, f"server-{number}", [*command, ports[name]])
            wait_until(lambda name=name: answers(ports[name]), child.last_lines)
        runs = [{name: uvloop.run(load(port)) for name, port in ports.items()} for _ in range(3)]
    rates = {name: [len(run[name]) / _LOAD_SECONDS for run in runs] for name in ports}
    for name in ports:
        p50, p99 = np.percentile([latency for run in runs for latency in run[name]], [50, 99])
        yield f"{name}: {spread(rates[name])} requests/s, p50 {p50:.1f} ms, p99 {p99:.1f} ms"
    ours, *theirs = map(statistics.median, rates.values())
    yield f"Against the faster of the two: {ours / max(theirs):.1f}×"


if __name__ == "__main__":
    run_rows(__doc__, join, windows, serve)
