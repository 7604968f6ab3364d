"""Runs a loop for 20 minutes (`make soak`), and checks that what its processes use levels off."""

import argparse
import os
import statistics
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.loop import HEADRACE, running_loop

_SAMPLE_SECONDS = 5
_MIN_SWAPS = 1000
_SETTINGS = {
    "spaces": {"env": "CartPole-v1"},
    "replay": {"capacity": 100_000},
    # Hourly checkpoints level off only after a day, so the run keeps just the last few.
    "checkpoints": {"interval_seconds": 5, "keep_hourly": 0, "keep_daily": 0, "keep_weekly": 0},
}
# How far the last third's mean may be above the middle third's.
_ALLOWED = {"memory_mb": 8, "threads": 1, "descriptors": 4, "disk_mb": 8}


def usage(child, folder):
    process, disk = psutil.Process(child.process.pid), 0
    for file in folder.rglob("*"):
        with suppress(FileNotFoundError):
            disk += file.stat().st_size
    return {
        "memory_mb": process.memory_info().rss / 2**20,
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "disk_mb": disk / 2**20,
    }


def soak(loop, minutes):
    watched = {
        "learner": (loop.learner, loop.settings.data_dir),
        "agent": (loop.spawn("agent", [*HEADRACE, "agent", loop.config]), Path(os.environ["HEADRACE_STATE_DIR"])),
    }
    samples, served = {name: [] for name in watched}, set()
    deadline = time.monotonic() + minutes * 60
    while time.monotonic() < deadline:
        time.sleep(_SAMPLE_SECONDS)
        assert all(child.running for child, _ in watched.values())
        for name, (child, folder) in watched.items():
            samples[name].append(usage(child, folder))
        # Swaps are counted from what the agent's steps say that it ran.
        served.update(loop.stored_steps()["version"].tolist())
    return samples, len(served)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    minutes = parser.parse_args().minutes
    with running_loop(**_SETTINGS) as loop:
        samples, swaps = soak(loop, minutes)
        status = loop.status()
    print(f"{swaps} versions served; {status.stored} steps, {status.updates} updates; alerts: {status.alerts}")
    growing = []
    for process, rows in samples.items():
        third = len(rows) // 3
        for measure, allowed in _ALLOWED.items():
            means = [statistics.fmean(row[measure] for row in rows[n * third : (n + 1) * third]) for n in range(3)]
            print(f"{process} {measure}, mean by thirds: " + ", ".join(f"{mean:.1f}" for mean in means))
            growing += [f"{process} {measure}"] * (means[2] - means[1] > allowed)
    assert not growing, f"still growing: {growing}"
    assert swaps > _MIN_SWAPS


if __name__ == "__main__":
    main()
