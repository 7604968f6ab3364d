"""Takes the measurements that are still missing, seed by seed across rows and sides."""

import math
import platform
import re
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.speed.peer_processes import ROOT, PeerError, Peers, pinned
from benchmarks.speed.rows import CORES, Trial
from headrace_infra.broker.jars import KAFKA_VERSION
from headrace_schemas.errors import HeadraceError

_PROBES = 3
_PEER_PACKAGES = {
    "sb3": ["stable-baselines3", "rl-zoo3"],
    "sbx": ["sbx-rl", "jax"],
    "reverb": ["dm-reverb"],
    "cpprb": ["cpprb"],
    "rllib": ["ray"],
}


class Plan(NamedTuple):
    """`seeds` and `caps` go by the name of a side or a row, or by None for all."""

    sides: list
    """Pairs of a row and one of its sides."""
    seeds: dict
    caps: dict
    seconds: float
    minutes: float = math.inf

    def missing(self, results):
        jobs = []
        for row, side in self.sides:
            count = min(self.seeds.get(row.name, self.seeds.get(None, row.repeats)), side.most or math.inf)
            cap = self.caps.get(side.name, self.caps.get(row.name, self.caps.get(None, row.cap)))
            seconds = cap if row.cap else self.seconds
            seeds = range(int(self.seeds.get(side.name, count)))
            jobs += [
                (seed, row, side, seconds) for seed in seeds if not results.has(row.name, side.name, seed, seconds)
            ]
        return sorted(jobs, key=lambda job: job[0])


def _circumstances():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = psutil.virtual_memory().total / 2**30
    versions = [f"Python {platform.python_version()}", f"Kafka {KAFKA_VERSION}"]
    versions += [f"{name} {version(name)}" for name in ("torch", "onnxruntime", "gymnasium")]
    versions += [f"{name} {pinned(peer, name)}" for peer, names in _PEER_PACKAGES.items() for name in names]
    commit = subprocess.run(["git", "describe", "--always", "--dirty"], capture_output=True, text=True, cwd=ROOT)
    return {
        "machine": f"{CORES} cores of {cpu[1] if cpu else platform.machine()}, {memory:.0f} GiB",
        "versions": ", ".join(versions),
        "commit": commit.stdout.strip(),
    }


def _threads(side, trial, earlier):
    if earlier or not side.probe:
        return earlier[0]["threads"] if earlier else 1
    # Noise only ever slows a trial, so the best of several, taken in turn, decides.
    trials = sorted({1, CORES}) * _PROBES
    return max(trials, key=lambda threads: side.probe(trial._replace(threads=threads))["value"])


def take(plan, results):
    """A side that fails is left out of the rest of the pass. Gives what went wrong."""
    jobs, circumstances, failures = plan.missing(results), _circumstances(), {}
    deadline = time.monotonic() + 60 * plan.minutes
    with Peers() as peers:
        for done, (seed, row, side, seconds) in enumerate(jobs, 1):
            if (name := f"{row.name} {side.name}") in failures or (started := time.monotonic()) > deadline:
                continue
            trial = Trial(peers, seed, seconds, 1)
            try:
                threads = _threads(side, trial, results.of(row.name, side.name))
                figures = side.measure(trial._replace(threads=threads))
            except (PeerError, HeadraceError, AssertionError) as error:
                failures[name] = outcome = f"failed: {error}"
            else:
                took = round(time.monotonic() - started, 1)
                terms = {"row": row.name, "side": side.name, "seed": seed, "seconds": seconds, "threads": threads}
                results.add(terms | figures | {"took_seconds": took} | circumstances)
                value = "missed its cap" if figures["value"] is None else f"{figures['value']:,.1f} {row.unit}"
                outcome = f"{value} (took {took:g} s)"
            print(f"{done}/{len(jobs)} {name}, seed {seed}: {outcome}", file=sys.stderr, flush=True)
    return failures
