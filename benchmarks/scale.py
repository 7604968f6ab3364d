"""Start-up, checkpoint pause and memory with large stores: `make bench-scale`.

Steps reach the store through Kafka and a real learner, at full speed. A second learner then resumes in a
process of its own, trains and takes checkpoints.
"""

import argparse
import json
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.measuring import spread
from headrace_learner.alerts import Alerts
from headrace_learner.ranks.calls import Calls
from headrace_learner.ranks.group import Group
from headrace_learner.ranks.share import Share
from headrace_learner.settings_file import load_settings
from headrace_learner.training.host import Host
from headrace_learner.training.learner import Learner
from tests.support.loop import running_loop

_CASES = [(1_000_000, 2048), (10_000_000, 2048), (10_000_000, 256)]


def peak_mb(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def resume(config):
    imported_bytes, started = psutil.Process().memory_info().rss, time.perf_counter()
    settings = load_settings(Path(config))
    host = Host.of(Path(config), settings, Alerts())
    calls = Calls(Group(), Share(Path(config), settings, Group(), host.alerts, threading.Event()))
    with Learner(settings, host, calls) as learner:
        updates = learner.trainer.updates
        while learner.trainer.updates == updates:
            learner.step()
        first_update, pauses, longest_steps = time.perf_counter() - started, [], []
        for _ in range(5):
            started = time.perf_counter()
            learner.checkpoint()
            pauses.append(1000 * (time.perf_counter() - started))
            taken_at, durations = learner.statuses.now().checkpoint_at, []
            while learner.statuses.now().checkpoint_at == taken_at or len(durations) < 20:
                started = time.perf_counter()
                learner.step()
                durations.append(1000 * (time.perf_counter() - started))
            longest_steps.append(max(durations))
    print(json.dumps([first_update, pauses, longest_steps, imported_bytes / 2**20, peak_mb("self")]))


def measure(steps, memory_mb):
    random = np.random.default_rng(0)
    observations, actions = random.standard_normal((500, 200, 4), np.float32), random.integers(2, size=200)
    with running_loop(replay={"capacity": steps, "memory_mb": memory_mb}) as loop:
        agent = loop.agent()
        for number in range(steps // 200):
            agent.episode(observations[0, 0]).record_many(actions, observations[number % 500], actions, terminated=True)
        loop.until(lambda status: status.stored == steps, "every step", 600)
        updates = loop.status().updates
        loop.until(lambda status: status.updates > updates + 1000, "every step to be admitted")
        filling_mb = peak_mb(loop.learner.process.pid)
        loop.stop()
        command = [sys.executable, "-m", "benchmarks.scale", "--resume", loop.config]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    first_update, pauses, longest_steps, imported_mb, resumed_mb = json.loads(output)
    return (
        f"{steps:,} steps, budget {memory_mb} MB: first update after {first_update:.1f} s; checkpoint pause "
        f"{spread(pauses)} ms; longest round while one is written {spread(longest_steps)} ms; "
        f"peak above the {imported_mb:,.0f} MB of imports: {filling_mb - imported_mb:,.0f} MB while filling, "
        f"{resumed_mb - imported_mb:,.0f} MB after the resume"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resume", help=argparse.SUPPRESS)
    if config := parser.parse_args().resume:
        resume(config)
    else:
        for case in _CASES:
            print(measure(*case), flush=True)
